"""Two small pipelines, for which schedules are trained by `fg.train_pipeline` at its defaults.

A ResNet judges alignment, and the distance is measured in its features and in DINOv2's. Training sees neither. The
held-out images go through the VAE first, as samples do: no schedule can change what the VAE loses.
"""

import functools
import shutil
import subprocess
import sys
from typing import NamedTuple

import diffusers
import safetensors.torch
import torch
import torch.nn.functional as F
from transformers import AutoImageProcessor, Dinov2Model

import fastguide as fg
from benchmarks.frontier import scenes, scenes_pipeline
from examples import fashion_pipeline
from examples.fashion_pipeline import CAPTIONS, DEBIAN_FOLDER, load_fashion
from fastguide.demo.models import residual_classifier
from fastguide.demo.testbed import CountedRows, Images, fit
from fastguide.evaluation.catalogue import MetricWeights
from fastguide.evaluation.frechet import frechet_distance, moments
from fastguide.runtime.files import write_atomically
from fastguide.runtime.processes import default_device
from fastguide.sampling.flow import take
from fastguide.workflows.backbone import load_backbone
from fastguide.workflows.options import PAPER_NEGATIVE, ModelOptions

SAMPLES, REFERENCES = 1500, 4000
JUDGE_IMAGES, JUDGE_STEPS = 12_000, 700
DINOV2_SIDE = 56  # a patch for every 8 pixels of the 32 that there are


class Assessment(NamedTuple):
    accuracy: float
    distance: float
    classifier_distance: float
    rows: float


class TextToImage:
    """A subclass gives the captions, their [captions, attributes] `labels`, `build`, and `images` for the judge."""

    text_length = 0

    def __init__(self, folder):
        diffusers.logging.set_verbosity_error()  # these short text encoders cut the negative prompt, by design
        self.folder, self.device = folder, default_device()
        self.fashion = load_fashion(DEBIAN_FOLDER, self.device, side=28)
        if not (folder / "pipeline").exists():
            self.build()
        self.backbone = load_backbone(str(folder / "pipeline"), ModelOptions(max_sequence_length=self.text_length))
        self.backbone.pipe.to(self.device)
        self.labels = self.labels.to(self.device)
        self.sizes = (self.labels.amax(0) + 1).tolist()
        self.data, self.held_out = self.images()
        self.dinov2 = Dinov2Model.from_pretrained(MetricWeights.dinov2).to(self.device)
        self.processor = AutoImageProcessor.from_pretrained(MetricWeights.dinov2, do_resize=False, do_center_crop=False)

    def kept(self, name, make):
        """Tensors that are computed once for a pipeline."""
        if not (path := self.folder / f"{name}.safetensors").exists():
            write_atomically(path, safetensors.torch.save(make()))
        return safetensors.torch.load_file(path, str(self.device))

    @torch.no_grad()
    def through_vae(self, pixels):
        return (self.backbone.decode(self.backbone.encode_images(part / 2 + 0.5)) for part in pixels.split(50))

    @functools.cached_property
    def classifier(self):
        def loss(model, pixels, cond):
            logits = model(pixels + 0.05 * torch.randn_like(pixels)).split(self.sizes, 1)
            return sum(map(F.cross_entropy, logits, self.labels[cond].T))

        def trained():
            data = Images(2 * torch.cat(list(self.through_vae(self.data.pixels))) - 1, self.data.cond)
            with torch.enable_grad():
                return fit(model, loss, data, JUDGE_STEPS, "judge").state_dict()

        torch.manual_seed(0)
        model = residual_classifier((3, 32, 32), sum(self.sizes))
        model.load_state_dict(self.kept("resnet", trained))
        return model.to(self.device).eval()

    def features(self, batches):
        """The judges' features of batches of images in [0, 1]."""
        found = []
        for images in batches:
            larger = F.interpolate(images, DINOV2_SIDE, mode="bicubic").clamp(0, 1)
            inputs = self.processor(larger, do_rescale=False, return_tensors="pt")
            found.append((self.dinov2(**inputs).pooler_output, self.classifier.features(2 * images - 1)))
        return dict(zip(("dinov2", "classifier"), map(torch.cat, zip(*found, strict=True)), strict=True))

    @functools.cached_property
    def real(self):
        return self.kept("real", lambda: self.features(self.through_vae(self.held_out.pixels)))

    @functools.cached_property
    def prompts(self):
        """The conds of the held-out samples' captions, and then the negative one."""
        distinct, rows = self.held_out.cond[:SAMPLES].unique(return_inverse=True)
        encoded = self.backbone.encode_prompts([*(self.captions[i] for i in distinct), PAPER_NEGATIVE])
        return take(encoded, rows), take(encoded, -1)

    def learn(self, progress, seed, **options):
        """The learned schedule, whatever the command's verdict on it. Prints the model passes of the whole command."""
        out, passes = self.folder / f"rollout-{seed}", []

        def count(_, inputs, output):
            passes.append(len(inputs[0]) * (3 if inputs[0].requires_grad else 1))  # a backward pass counts as two

        shutil.rmtree(out, ignore_errors=True)  # an earlier run of this benchmark
        with self.backbone.pipe.transformer.register_forward_hook(count):
            places = {"out": out, "cache": self.folder / "cache", "max_sequence_length": self.text_length}
            fg.train_pipeline(self.backbone.pipe, self.folder / "train", seed=seed, **places | options)
        print(f"The command took {sum(passes):,} model passes.")
        return fg.load_schedule(out / "learned" if (out / "learned").exists() else out)

    def sampled(self, omega, velocity, rows=slice(None), **options):
        """Batches of latents for the held-out captions, always from the same noise."""
        shape = self.backbone.encode_images(self.held_out.pixels[:1]).shape[1:]
        noise = torch.randn(SAMPLES, *shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        conds, negative = self.prompts
        options |= {"negative": negative, "omega": omega} | self.backbone.flow_options()
        for part in torch.arange(SAMPLES)[rows].split(50):
            yield fg.sample(velocity, noise[part], take(conds, part), **options)

    @torch.no_grad()
    def assess(self, omega, **options):
        """A sample counts as accurate if the judge finds every attribute of its caption."""
        counted = CountedRows(self.backbone.velocity)
        ours = self.features(map(self.backbone.decode, self.sampled(omega, counted, **options)))
        found = torch.stack([each.argmax(1) for each in self.classifier.head(ours["classifier"]).split(self.sizes, 1)])
        accuracy = (self.labels[self.held_out.cond[:SAMPLES]] == found.T).all(1).float().mean()
        distances = [float(frechet_distance(moments(ours[name]), moments(self.real[name]))) for name in ours]
        return Assessment(float(accuracy), *distances, counted.rows / (2 * SAMPLES * options["steps"]))


class Garments(TextToImage):
    """The Flux pipeline of examples/fashion_pipeline.py, with ten captions."""

    captions, labels = CAPTIONS, torch.arange(10)[:, None]

    def build(self):
        subprocess.run([sys.executable, fashion_pipeline.__file__, self.folder], check=True)

    def images(self):
        for (pixels, cond), count in zip(self.fashion, (JUDGE_IMAGES, REFERENCES), strict=True):
            yield fashion_pipeline.as_rgb(Images(pixels[:count], cond[:count]))


class Scenes(TextToImage):
    """An SD3 pipeline, judged only on combinations that neither it nor the schedule was trained on."""

    captions, labels, text_length = scenes.CAPTIONS, scenes.LABELS[:, :4], scenes_pipeline.T5_TOKENS

    def build(self):
        scenes_pipeline.build(self.folder, self.fashion[0], self.device)

    def images(self):
        yield scenes.compose(self.fashion[0], torch.ones_like(scenes.HELD_OUT), JUDGE_IMAGES)
        yield scenes.compose(self.fashion[1], scenes.HELD_OUT, REFERENCES)
