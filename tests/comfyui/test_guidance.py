"""Fastguide Guidance against the same guidance written as a CFG function of ComfyUI's."""

from dataclasses import replace

import pytest
import torch

import fastguide as fg
from fastguide.schedules.fixed import IntervalDial
from tests.comfyui.networks import CLASSES, prompt
from tests.comfyui.workflows import (
    CACHE,
    custom,
    custom_parts,
    distance,
    fields,
    host,
    ksampler,
    split,
    with_options,
)
from tests.reference import diffusers_guider, random_dial

INTERVAL = {"omega": 2.0, "start": 0.21, "stop": 0.62}


def by_hand(model, weight, flow=True):
    def guide(arguments):
        sigma, cond = float(arguments["sigma"][0]), arguments["cond"]
        return cond + weight(1 - sigma if flow else 1 / (1 + sigma)) * (cond - arguments["uncond"])

    return with_options(model, sampler_cfg_function=guide)


def interval(s):
    return 2.0 * (0.21 <= s <= 0.62)


@pytest.fixture
def dial(tmp_path):
    schedule = random_dial(CLASSES).cpu()
    schedule.provenance = replace(schedule.provenance, latent_shape=[4, 8, 8])
    schedule.save(tmp_path / "fastguide/schedules/mine")
    return schedule


@pytest.mark.parametrize("sampler", host().samplers)
def test_an_interval_equals_guidance_by_hand_and_skips_passes(comfy, said, sampler):
    model, options = fields(flow=False), {"sampler_name": sampler, "steps": 8}
    stock = ksampler(by_hand(model, interval, flow=False), **options)
    result = ksampler(comfy("FastguideGuidance", model=model, **INTERVAL), **options)
    assert distance(result, stock) < 1e-4
    assert (result.passes < stock.passes) == ("cfg" not in sampler)
    assert f"Ran {result.passes:g} of {stock.passes:g} model passes" in said()


@pytest.mark.parametrize(
    ("inputs", "weight"),
    [
        (INTERVAL, interval),
        ({"schedule": "constant", "omega": 1.5}, lambda s: 1.5),
        ({"schedule": "clamp-linear", "omega": 3.0, "floor": 0.5}, lambda s: max(0.5, 6 * s)),
        ({"schedule": "fallback", "strength": 0.75}, interval),
    ],
)
def test_hand_set_schedules_replace_the_samplers_own_scale(comfy, tmp_path, inputs, weight):
    IntervalDial(1.0, 0.21, 0.62, middle=1.0, strongest=3.0).save(tmp_path / "fastguide/schedules/fallback")
    guided = comfy("FastguideGuidance", model=(model := fields()), **inputs)
    assert distance(ksampler(guided, cfg=1.0), ksampler(by_hand(model, weight))) < 1e-5


@pytest.mark.parametrize(("name", "rule"), [("Rescale", fg.Rescale()), ("CFG-Zero*", fg.ZeroStar()), ("APG", fg.APG())])
def test_rules_are_those_of_diffusers_guiders(comfy, name, rule):
    def guide(arguments):
        sigma = arguments["sigma"][0]
        return sigma * diffusers_guider(rule, 4.0).forward(arguments["cond"] / sigma, arguments["uncond"] / sigma)[0]

    model, shape = fields(), (2, 4, 24, 24)
    stock = ksampler(with_options(model, sampler_cfg_function=guide), shape=shape)
    result = ksampler(comfy("FastguideGuidance", model=model, schedule="constant", rule=name), shape=shape)
    assert distance(result, stock) < 1e-4 < distance(ksampler(model, cfg=5.0, shape=shape), stock) / 10


@pytest.mark.parametrize("strength", [0.1, 0.9])
def test_a_learned_schedule_gives_the_steppers_trajectory(comfy, dial, strength):
    model, embedding = fields(), prompt(1)[0][0]
    network, x = model.model.diffusion_model.network, torch.randn(2, 4, 12, 12, generator=torch.manual_seed(1))
    for step in fg.Stepper(omega=dial.at_strength(strength).bind(embedding[0]), sigmas=custom_parts(model)["sigmas"]):
        x = step(x, *(network(x, step.sigma, k * embedding) for k in (1, 0)[: 1 + step.guided]))
    passes = network.rows / 2
    result = ksampler(comfy("FastguideGuidance", model=model, schedule="mine", strength=strength))
    torch.testing.assert_close(result.latents, x, atol=1e-4, rtol=0)
    assert 20 < result.passes == passes < 40


def test_a_split_run_is_guided_as_a_whole_one(comfy, dial):
    guided = comfy("FastguideGuidance", model=fields(), schedule="mine")
    whole, parts = ksampler(guided), split(guided, guided, at=15)
    assert parts.passes == whole.passes
    assert distance(parts, whole) < 1e-5


def test_other_nodes_cfg_functions_see_the_schedules_weight(comfy, dial):
    def halved(arguments):
        return arguments["cond"].lerp(arguments["uncond"], (1 - arguments["cond_scale"]) / 2)

    def doubled(arguments):
        return arguments["cond_denoised"].lerp(arguments["denoised"], 2)

    for inputs in (INTERVAL, {"schedule": "mine"}):
        guided = comfy("FastguideGuidance", model=fields(), **inputs)
        plain, half = ksampler(guided), with_options(guided, sampler_cfg_function=halved)
        assert distance(ksampler(with_options(half, sampler_post_cfg_function=[doubled])), plain) < 1e-5
        assert distance(ksampler(half), plain) > 1e-3


@pytest.mark.parametrize("inputs", [INTERVAL, INTERVAL | {"rule": "Rescale"}, {"schedule": "mine"}])
def test_both_nodes_work_together_in_either_order(comfy, dial, inputs):
    guided = comfy("FastguideGuidance", model=(model := fields()), **inputs)
    fast, stock = comfy("FastguideSpeed", model=guided), ksampler(guided)
    assert torch.equal(ksampler(fast).latents, stock.latents)
    stock, result = ksampler(guided, seed=2), ksampler(fast, seed=2)
    assert result.passes <= stock.passes / 2
    assert distance(result, stock) < 0.005
    turned = comfy("FastguideGuidance", model=comfy("FastguideSpeed", model=model), **inputs)
    assert torch.equal(ksampler(turned, seed=2).latents, result.latents)


def test_beside_another_step_cache_no_pass_is_skipped_and_it_says_so(comfy, said):
    cached = comfy("EasyCache", model=(model := fields()), **CACHE | {"reuse_threshold": 0.0})
    guided = comfy("FastguideGuidance", model=cached, **INTERVAL)
    assert "Another step cache, easycache" in said()
    assert (result := ksampler(guided)).passes == 40
    assert distance(result, ksampler(by_hand(model, interval))) < 1e-5


@pytest.mark.parametrize(
    ("flow", "inputs", "reason"),
    [
        (False, {}, "trained for a flow model"),
        (True, {"latent_image": {"samples": torch.ones(1, 2, 8, 8)}}, "latents of 4 channels"),
        (True, {"shape": (1, 4, 3, 8, 8)}, "these latents are a video"),
        (True, {"positive": prompt(1, pooled_output=torch.ones(1, 9))}, "text encoder gives 9"),
        (True, {"positive": prompt(1) + prompt(2)}, "one positive prompt"),
    ],
)
def test_a_learned_schedule_is_refused_with_the_reason_before_any_pass(comfy, dial, flow, inputs, reason):
    with pytest.raises(ValueError, match=reason):
        ksampler(comfy("FastguideGuidance", model=(model := fields(flow)), schedule="mine"), **inputs)
    assert not model.model.diffusion_model.network.rows


def test_a_schedule_that_is_saved_again_is_loaded_again(comfy, dial, tmp_path):
    node = comfy.nodes["FastguideGuidance"]
    before = node.IS_CHANGED(schedule="mine")
    assert node.INPUT_TYPES()["required"]["schedule"][0][-1] == "mine"
    assert node.IS_CHANGED(schedule="mine") == before
    fg.Constant(1).save(tmp_path / "fastguide/schedules/mine")
    assert node.IS_CHANGED(schedule="mine") != before


def test_bad_inputs_are_named(comfy):
    guided = comfy("FastguideGuidance", model=(model := fields()))
    with pytest.raises(ValueError, match="use KSampler or CFGGuider"):
        custom(model, guider=comfy("BasicGuider", model=guided, conditioning=prompt(1)))
    for bad, words in (({"start": 0.9}, "start <= stop"), ({"rule": "x"}, "one of"), ({"schedule": "x"}, "named 'x'")):
        with pytest.raises(ValueError, match=words):
            comfy("FastguideGuidance", model=model, **bad)
