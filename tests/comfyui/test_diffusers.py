"""What was made with a diffusers pipeline, in ComfyUI with the same transformer and prompt."""

import pytest
import torch
from torch import nn

import fastguide as fg
from fastguide.families import unpack
from fastguide.sampling.step import Step
from fastguide.workflows.backbone import Backbone
from tests import tiny
from tests.comfyui.workflows import Result, counted, distance
from tests.reference import random_dial


class Transformer(nn.Module):
    """A pipeline's, as ComfyUI calls a network: on unpacked latents. The context only says which prompt is meant."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.rows = backbone, 0
        self.prompts = backbone.encode_prompts(["a red cat", "blurry"])

    def forward(self, x, sigma, context, control):
        self.rows += len(x)
        own = {
            name: value[(context[:, 0, 0] != self.prompts["tokens"][0, 0, 0]).long()]
            for name, value in self.prompts.items()
        }
        return -self.backbone.velocity(x, torch.full((len(x),), 1 - sigma), own)

    def conditioning(self, row):
        tokens, options = self.prompts["tokens"][row, None].clone(), {"pooled_output": None}
        tokens[0, 0, 0] += row
        names = {"pooled": "pooled_output", "mask": "attention_mask"}
        return [[tokens, options | {names[k]: value[row, None] for k, value in self.prompts.items() if k in names}]]


class Both:
    def __init__(self, comfy, family):
        self.comfy, self.family, self.pipe = comfy, family, tiny.pipeline(family)
        self.network = Transformer(Backbone(self.pipe, torch.device("cpu"), tiny.SIZE, tiny.LENGTH))
        self.like = self.network.backbone.encode_images(torch.zeros(1, 3, tiny.SIZE, tiny.SIZE))
        self.model = comfy.model(self.network, channels=self.like.shape[1])

    def in_diffusers(self, steps, seed=1):
        noise = torch.randn(self.like.shape, generator=torch.manual_seed(seed))
        latents = self.pipe._pack_latents(noise, *noise.shape) if self.family == "flux" else noise
        options = tiny.stock_scale(self.family, 2.0) | {"num_inference_steps": steps, "latents": latents}
        result = tiny.call(self.pipe, ["a red cat"], **options)
        return Result(unpack(result, noise) if self.family == "flux" else result, 0)

    def in_comfyui(self, model):
        """With the sigmas of the pipeline's latest call."""
        comfy, prompts = (
            self.comfy,
            dict(zip(("positive", "negative"), map(self.network.conditioning, (0, 1)), strict=True)),
        )
        parts = {
            "noise": comfy("RandomNoise", noise_seed=1),
            "guider": comfy("CFGGuider", model=model, cfg=3.0, **prompts),
        }
        parts |= {"sampler": comfy("KSamplerSelect", sampler_name="euler"), "sigmas": self.pipe.scheduler.sigmas}
        return counted(model, "SamplerCustomAdvanced", **parts, latent_image={"samples": 0 * self.like})


@pytest.mark.parametrize("family", ["sd3", "flux", "z-image"])
def test_a_learned_schedule_gives_the_same_weights(comfy, tmp_path, monkeypatch, family):
    both, schedule, weights = Both(comfy, family), random_dial(tiny.WIDTH).cpu(), []
    schedule.save(tmp_path / "fastguide/schedules/mine")
    with fg.guide(both.pipe, omega=schedule.at_strength(0.8), record=True) as report:
        expected = both.in_diffusers(8)
    weigh = Step.weight
    monkeypatch.setattr(Step, "weight", lambda *arguments: weights.append(weigh(*arguments)) or weights[-1])
    result = both.in_comfyui(comfy("FastguideGuidance", model=both.model, schedule="mine", strength=0.8))
    torch.testing.assert_close(torch.cat(weights), torch.cat([each for each in report.weights if each.any()]))
    assert result.passes == report.rows < 16
    assert distance(result, expected) < 1e-5


def test_a_plan_that_was_calibrated_on_a_pipeline_gives_its_picture(comfy, tmp_path):
    both = Both(comfy, "flux")
    with fg.guide(both.pipe, calibrate=(plan := fg.Plan())):
        both.in_diffusers(12, seed=0)
    plan.save(tmp_path / "fastguide/plans/flux")
    with fg.guide(both.pipe, plan=plan):
        planned = both.in_diffusers(12)
    stock, result = both.in_diffusers(12), both.in_comfyui(comfy("FastguideSpeed", model=both.model, plan="flux"))
    assert result.passes == 12
    assert distance(result, planned) < distance(planned, stock) / 10
