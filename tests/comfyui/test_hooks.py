"""What the nodes rely on in ComfyUI. Run with a checkout and without, these hold the stand-in to the real thing."""

import pytest
import torch

from tests.comfyui.networks import Fields, prompt
from tests.comfyui.standin import StandIn
from tests.comfyui.workflows import CACHE, custom, custom_parts, fields, ksampler, needs_checkout, with_options


def test_wrappers_nest_and_one_that_is_added_during_a_run_is_innermost_and_gone_after_it(comfy):
    model, order = fields().clone(), []

    def wrapper(name):
        def wrapped(executor, *arguments, **named):
            order.append((name, hasattr(executor.class_obj, "sampler_function")))
            if name == "outer_sample":
                wrappers = executor.class_obj.model_options["transformer_options"]["wrappers"]
                wrappers["sampler_sample"]["late"] = [wrapper("late")]
            return executor(*arguments, **named)

        return wrapped

    for hook in ("predict_noise", "sampler_sample", "outer_sample"):
        model.add_wrapper_with_key(hook, "test", wrapper(hook))
    ksampler(model, steps=2)
    assert order == [("outer_sample", False), ("sampler_sample", True), ("late", True), *[("predict_noise", False)] * 2]
    assert list(model.wrappers["sampler_sample"]) == ["test"]


def test_a_clone_has_wrappers_and_options_of_its_own(comfy):
    (model := fields()).add_wrapper_with_key("outer_sample", "test", print)
    comfy("EasyCache", model=model, **CACHE).remove_wrappers_with_key("outer_sample", "test")
    assert model.get_wrappers("outer_sample", "test") == [print]
    assert "easycache" not in model.model_options["transformer_options"]


@pytest.mark.parametrize(("cfg", "forced", "passes"), [(3.0, False, 2), (1.0, False, 1), (1.0, True, 2)])
def test_cfg_functions_see_both_outputs_and_a_scale_of_one_drops_a_pass(comfy, cfg, forced, passes):
    before, after = {}, {}
    model = with_options(
        fields(),
        sampler_pre_cfg_function=[lambda arguments: before.update(arguments) or arguments["conds_out"]],
        sampler_post_cfg_function=[lambda arguments: after.update(arguments) or arguments["denoised"]],
        disable_cfg1_optimization=forced,
    )
    result = ksampler(model, steps=1, cfg=cfg)
    cond, uncond = before["conds_out"]
    assert (result.passes, after["uncond"] is None, before["cond_scale"]) == (passes, passes == 1, cfg)
    assert after["cond_denoised"] is cond
    assert after["uncond_denoised"] is uncond
    torch.testing.assert_close(result.latents, uncond + cfg * (cond - uncond))


def test_a_cfg_pp_sampler_adds_its_function_after_the_models(comfy):
    seen = []

    def own(arguments):
        seen.append(arguments["model_options"]["sampler_post_cfg_function"])
        return arguments["denoised"]

    result = ksampler(with_options(fields(), sampler_post_cfg_function=[own]), cfg=1.0, sampler_name="euler_cfg_pp")
    assert (result.passes, len(seen[0]), seen[0][0]) == (40, 2, own)


def test_an_empty_list_of_sigmas_returns_the_latents(comfy):
    assert not custom(fields(), sigmas=custom_parts(fields())["sigmas"][:0]).latents.any()


@needs_checkout
@pytest.mark.parametrize("sampler", ["euler", "heun", "euler_cfg_pp"])
@pytest.mark.parametrize("flow", [True, False])
def test_the_stand_in_gives_the_real_picture_and_says_the_same(comfy, said, tmp_path, sampler, flow):
    picture, mask = torch.randn(2, 4, 12, 12), (torch.rand(1, 1, 12, 12) > 0.3).float()
    sigmas, results = torch.linspace(0.95 if flow else 8, 0, 13), []
    (stand_in := StandIn()).folder_paths.models_dir = tmp_path / "other"
    for each in (comfy, stand_in):
        model, positive = each.model(Fields(flow), flow), prompt(1)
        if flow:  # on which the two turn a share of the run into the same sigma
            positive = each.controlled(positive, torch.full((1, 1, 1, 1), 0.2), 0.3, 0.7)
            positive += each("ConditioningSetTimestepRange", conditioning=prompt(2), start=0.5, end=1.0)
        for patched in (model, *[each("FastguideSpeed", model=each("FastguideGuidance", model=model))] * 2):
            parts = {"guider": each("CFGGuider", model=patched, positive=positive, negative=prompt(None), cfg=2.0)}
            parts |= {
                "noise": each("RandomNoise", noise_seed=3),
                "sampler": each("KSamplerSelect", sampler_name=sampler),
            }
            latent = {"samples": picture, "noise_mask": mask}
            latents = each("SamplerCustomAdvanced", **parts, sigmas=sigmas, latent_image=latent)["samples"]
            results.append((latents, said().partition("Estimated")[0]))
    for (real, real_words), (stood_in, words) in zip(results[:3], results[3:], strict=True):
        torch.testing.assert_close(stood_in, real, atol=1e-3, rtol=0)
        assert words == real_words
