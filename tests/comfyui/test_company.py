"""Fastguide Speed beside those of ComfyUI's own nodes that the stand-in does not have."""

import inspect

import pytest
import torch

from tests.comfyui.networks import prompt
from tests.comfyui.workflows import CACHE, custom, distance, fields, ksampler, learned, needs_checkout

pytestmark = needs_checkout
WINDOWS = {"context_length": 4, "context_overlap": 2, "context_schedule": "standard_static", "context_stride": 1}
WINDOWS |= {"closed_loop": False, "fuse_method": "pyramid", "dim": 2}
PATCHES = {
    "RescaleCFG": {"multiplier": 0.7},
    "CFGZeroStar": {},
    "CFGNorm": {"strength": 1.0},
    "APG": {"eta": 0.2, "norm_threshold": 2.0, "momentum": 0.0},
    "CFGOverride": {"cfg": 7.0, "start_percent": 0.22, "end_percent": 0.57},
    "ContextWindowsManual": WINDOWS,
}


def with_defaults(comfy, name, **inputs):
    if name not in comfy.nodes:
        pytest.skip(f"ComfyUI {comfy.version} has no {name}")
    required = comfy.nodes[name].INPUT_TYPES()["required"]
    defaults = {key: options[0]["default"] for key, (_, *options) in required.items() if "default" in dict(*options)}
    return comfy(name, **defaults | inputs)


def assert_fast_and_close(result, stock, unpatched):
    assert result.passes <= stock.passes / 2
    assert distance(result, stock) < distance(unpatched, stock) / 10


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_before_or_after_the_node(comfy, name):
    model, shape = fields(), (1, 4, 8, 12, 12)
    patched = with_defaults(comfy, name, model=model, **PATCHES[name])
    before = learned(patched, shape=shape)
    after = with_defaults(comfy, name, model=comfy("FastguideSpeed", model=model), **PATCHES[name])
    stock, result = ksampler(patched, shape=shape), ksampler(before, shape=shape)
    assert torch.equal(ksampler(after, shape=shape).latents, result.latents)
    assert result.passes <= stock.passes / 2
    assert distance(result, stock) < distance(ksampler(patched, shape=shape, steps=10), stock) / 10


def test_sequential_context_windows_are_each_a_run_of_their_own(comfy, said):
    if "sequential_steps" not in inspect.signature(comfy.nodes["ContextWindowsManual"].execute).parameters:
        pytest.skip(f"ComfyUI {comfy.version} has none")
    fast, shape = comfy("FastguideSpeed", model=(model := fields())), (1, 4, 8, 12, 12)
    model, fast = (
        with_defaults(comfy, "ContextWindowsManual", model=each, sequential_steps=20, **WINDOWS)
        for each in (model, fast)
    )
    ksampler(fast, seed=0, shape=shape)
    stock, result = ksampler(model, shape=shape), ksampler(fast, shape=shape)
    assert f"Ran {result.passes:g} of {stock.passes:g}" in said()
    assert result.passes <= stock.passes / 2
    assert distance(result, stock) < 0.01


def test_a_lora_after_the_plan_was_learned(comfy):
    fast, stocks = learned(model := fields()), []
    up, down = 0.3 * torch.randn(16, 2), torch.randn(2, 6)
    for each in (model, fast):
        (each := each.clone()).add_patches({"diffusion_model.network.means.weight": ("diff", (up @ down,))}, 0.5)
        stocks.append(ksampler(each))
    assert_fast_and_close(*stocks[::-1], ksampler(model))


def test_a_hook_whose_strength_has_keyframes(comfy):
    from comfy import hooks

    hook, group = hooks.WeightHook(), hooks.HookGroup()
    hook.weights = {"diffusion_model.network.means.weight": ("diff", (0.2 * torch.randn(16, 6),))}
    hook.need_weight_init = False
    for strength, start in ((1.0, 0.0), (0.0, 0.42)):
        hook.hook_keyframe.add(hooks.HookKeyframe(strength, start))
    group.add(hook)
    fast = learned(model := fields())
    stock, result = (ksampler(each, positive=prompt(1, hooks=group)) for each in (model, fast))
    assert_fast_and_close(result, stock, ksampler(model))


def test_a_compiled_model_shares_the_plan(comfy):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    expected = ksampler(fast := learned(fields()))
    set_torch_compile_wrapper(compiled := fast.clone(), backend="eager")
    assert (result := ksampler(compiled)).passes == expected.passes
    assert distance(result, expected) < 1e-4


@pytest.mark.parametrize("name", ["DualCFGGuider", "PerpNegGuider"])
def test_a_guider_with_three_prompts(comfy, said, name):
    def run(model, seed):
        if name == "PerpNegGuider":
            inputs = {"positive": prompt(1), "empty_conditioning": prompt(None), "cfg": 3.0, "neg_scale": 1.0}
            return custom(model, seed, guider=comfy(name, model=model, negative=prompt(2), **inputs))
        inputs = {"cond1": prompt(1), "cond2": prompt(2), "cfg_conds": 3.0, "cfg_cond2_negative": 2.0}
        return custom(model, seed, guider=comfy(name, model=model, negative=prompt(None), style="regular", **inputs))

    fast = comfy("FastguideSpeed", model=(model := fields()))
    assert torch.equal(run(fast, 0).latents, run(model, 0).latents)
    assert_fast_and_close(run(fast, 1), run(model, 1), custom(model))
    assert "Ran 30 of 60" in said()
    with pytest.raises(ValueError, match="use KSampler or CFGGuider"):
        run(comfy("FastguideGuidance", model=model), 0)


def test_cfg_override_wins_over_a_schedule_in_its_range(comfy):
    guided = comfy("FastguideGuidance", model=(model := fields()), rule="Rescale")
    for cfg in (2.0, 5.0):
        overridden = with_defaults(comfy, "CFGOverride", model=guided, cfg=cfg)
        assert distance(ksampler(overridden), ksampler(model, cfg=cfg)) < 1e-5


@pytest.mark.parametrize("name", ["LazyCache", "ForecastCache"])
def test_comfyuis_other_step_caches_are_recognised(comfy, name):
    cached = with_defaults(comfy, name, model=fields(), **CACHE if name == "LazyCache" else {})
    with pytest.raises(ValueError, match=f"and {name[:-5].lower()}_?cache both skip steps"):
        comfy("FastguideSpeed", model=cached)
