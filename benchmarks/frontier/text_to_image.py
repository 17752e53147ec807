"""The Flux pipeline of examples/fashion_pipeline.py, trained as `fastguide train` does, with the real CLIP reward.

A classifier judges alignment and DINOv2 the distance. The held-out images go through the VAE first, as samples do:
no schedule can change what the VAE loses.
"""

import functools
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from transformers import AutoImageProcessor, Dinov2Model

import fastguide as fg
from fastguide.demo.fashion import CAPTIONS, DEBIAN_FOLDER, load_fashion
from fastguide.demo.models import plain_classifier, residual_classifier
from fastguide.demo.testbed import CountedRows, classifier_loss, fit
from fastguide.evaluation.catalogue import MetricWeights
from fastguide.evaluation.frechet import frechet_distance, moments
from fastguide.runtime.files import write_atomically
from fastguide.sampling.flow import take
from fastguide.workflows.backbone import load_backbone
from fastguide.workflows.loading import load_pipeline
from fastguide.workflows.options import PAPER_NEGATIVE, ModelOptions, TrainOptions
from fastguide.workflows.training import Job, run_job

EXAMPLE = Path(__file__).parents[2] / "examples/fashion_pipeline.py"
SAMPLES, REFERENCES = 1500, 5000
DINOV2_SIDE = 70  # a patch for every 6 or 7 pixels of the 32 that there are
# CLIP takes a quarter of a second an image on one core, so these runs are shorter than the defaults.
ONE_STEP = {"batch_size": 16, "lr": 1e-4, "warmup_steps": 5, "steps": 120}
RUNS = {
    "rollout": {"batch_size": 32},
    "gan": ONE_STEP | {"steps": 400, "head_start": 0.7},
    "mmd-sc": ONE_STEP,
    "mmd-mc": ONE_STEP,
}


class Verdict(NamedTuple):
    accuracy: float
    distance: float
    classifier_distance: float
    rows: float


def grey(images):
    """The pipeline's images as Fashion-MNIST's."""
    return 2 * images[..., 2:-2, 2:-2].mean(1, keepdim=True) - 1


class TextToImage:
    def __init__(self, folder):
        if not (folder / "pipeline").exists():
            subprocess.run([sys.executable, EXAMPLE, folder], check=True)
        self.folder, self.backbone = folder, load_backbone(str(folder / "pipeline"), ModelOptions())
        device = self.backbone.device
        self.backbone.pipe.to(device)
        self.prompts = self.backbone.encode_prompts([*CAPTIONS, PAPER_NEGATIVE])
        self.data, self.held_out = load_fashion(DEBIAN_FOLDER, device, side=28)
        self.classifier, path = residual_classifier((1, 28, 28), 10), folder / "judge.safetensors"
        if not path.exists():
            trained = fit(self.classifier, classifier_loss, self.data, 1000, "judge")
            write_atomically(path, safetensors.torch.save(trained.state_dict()))
        self.classifier.load_state_dict(safetensors.torch.load_file(path))
        self.classifier.to(device).eval()
        self.dinov2 = Dinov2Model.from_pretrained(MetricWeights.dinov2).to(device)
        self.processor = AutoImageProcessor.from_pretrained(MetricWeights.dinov2, do_resize=False, do_center_crop=False)

    def learn(self, objective, seed, progress, **changes):
        out = self.folder / f"{objective}-{seed}"
        if not (out / "schedule.json").exists():
            options = TrainOptions(held_out=128 if objective == "rollout" else 0, cache=str(self.folder / "cache"))
            changes, device = RUNS[objective] | changes, self.backbone.device
            job = Job(
                self.folder / "train", out, objective, None, changes, options=options, resume=True, loop={"seed": seed}
            )
            _, comparison = run_job(
                job, lambda: load_pipeline(str(self.folder / "pipeline"), device, ModelOptions()), device
            )
            print(comparison and comparison.verdict(), comparison)
        return fg.load_schedule(out)

    def learn_without_clip(self):
        """The same rollout run with the other testbeds' kind of reward and features, to tell CLIP's part apart."""
        torch.manual_seed(1)
        model = fit(plain_classifier((1, 28, 28), 10), classifier_loss, self.data, 1000, "reward")
        latents = torch.cat(list(self.encoded(self.data.pixels[:4000])))
        conds = [take(self.prompts, label) | {"label": label} for label in range(10)]
        labels = self.data.cond.argmax(1).tolist()
        dataset = [(latent, conds[label]) for latent, label in zip(latents, labels, strict=False)]
        pixels = functools.lru_cache(1)(lambda x: grey(self.backbone.decode(x)))
        return fg.train(
            self.backbone.velocity,
            dataset,
            negative=take(self.prompts, -1) | {"label": torch.tensor(-1)},
            reward=lambda x, cond: model.log_probability(pixels(x), cond["label"]),
            features=lambda x: model.features(pixels(x)),
            **self.backbone.flow_options() | RUNS["rollout"],
        )

    def encoded(self, pixels):
        images = F.pad(pixels / 2 + 0.5, (2, 2, 2, 2)).expand(-1, 3, -1, -1)
        return map(self.backbone.encode_images, images.split(100))

    def features(self, batches):
        """DINOv2's and the classifier's, for batches of latents."""
        found = []
        for latents in batches:
            images = self.backbone.decode(latents)
            larger = F.interpolate(images, DINOV2_SIDE, mode="bicubic").clamp(0, 1)
            inputs = self.processor(larger, do_rescale=False, return_tensors="pt")
            found.append((self.dinov2(**inputs).pooler_output, self.classifier.features(grey(images))))
        return [torch.cat(column) for column in zip(*found, strict=True)]

    @functools.cached_property
    def real(self):
        return [moments(each) for each in self.features(self.encoded(self.held_out.pixels[:REFERENCES]))]

    @torch.no_grad()
    def assess(self, omega, **options):
        labels, counted = self.held_out.cond[:SAMPLES].argmax(1), CountedRows(self.backbone.velocity)
        noise = torch.randn(SAMPLES, 4, 8, 8, generator=torch.Generator().manual_seed(0)).to(labels.device)
        options |= {"negative": take(self.prompts, -1), "omega": omega} | self.backbone.flow_options()
        parts = list(zip(noise.split(100), labels.split(100), strict=True))
        ours = self.features(fg.sample(counted, x, take(self.prompts, rows), **options) for x, rows in parts)
        accuracy = (self.classifier.head(ours[1]).argmax(1) == labels).float().mean()
        distances = [float(frechet_distance(moments(a), b)) for a, b in zip(ours, self.real, strict=True)]
        return Verdict(float(accuracy), *distances, counted.rows / (2 * SAMPLES * options["steps"]))
