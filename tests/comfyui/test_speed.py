"""Fastguide Speed against stock ComfyUI, over samplers and kinds of run."""

import gc
import re
import weakref

import pytest
import torch

from tests.comfyui.networks import prompt
from tests.comfyui.workflows import (
    CACHE,
    custom,
    custom_parts,
    distance,
    fields,
    host,
    ksampler,
    learned,
    split,
    with_options,
)

AS_STOCK = ("dpm_adaptive", "dpmpp_2s_ancestral_cfg_pp")
PICTURE = torch.randn(2, 4, 12, 12, generator=torch.Generator().manual_seed(0)).cumsum(3) / 3


def estimate(words):
    return float(re.search(r"Estimated error: ([\d.]+)%", words)[1]) / 100


@pytest.mark.parametrize("flow", [True, False])
@pytest.mark.parametrize("sampler", host().samplers)
def test_every_sampler_is_stock_at_first_and_then_fast_or_says_why_not(comfy, said, sampler, flow):
    model, options = fields(flow), {"sampler_name": sampler, "cfg": 1.5 if "cfg" in sampler else 3.0, "steps": 16}
    fast, stock = comfy("FastguideSpeed", model=model, max_error=100), ksampler(model, **options)
    first = ksampler(fast, **options)
    assert torch.equal(first.latents, stock.latents)
    assert first.passes <= 1.5 * stock.passes
    if sampler in AS_STOCK:
        assert first.passes == stock.passes
        assert "runs as stock: its sampler" in said()
        return
    assert "learned from" in said()
    stock, result = (ksampler(each, seed=2, label=2, **options) for each in (model, fast))
    assert f"Ran {result.passes:g} of {stock.passes:g} model passes" in said()
    assert result.passes <= stock.passes / 2
    assert distance(result, stock) < distance(ksampler(model, seed=2, label=2, **options | {"steps": 8}), stock) / 3


@pytest.mark.parametrize("flow", [True, False])
@pytest.mark.parametrize("scheduler", host().schedulers)
def test_every_scheduler_is_fast_and_its_estimate_is_near(comfy, said, scheduler, flow):
    fast = learned(model := fields(flow), speed=3, scheduler=scheduler)
    stock, result = (ksampler(each, scheduler=scheduler) for each in (model, fast))
    assert result.passes <= stock.passes / 3
    assert (error := distance(result, stock)) < 0.01
    assert error / 5 < estimate(said()) < 5 * error


def test_one_run_serves_other_prompts_sizes_steps_scales_batches_and_weights(comfy):
    learned(fields())
    changes = [{"label": 3}, {"shape": (1, 4, 20, 16)}, {"steps": 12}, {"steps": 36}, {"cfg": 6.0}, {"cfg": 1.0}]
    changes += [
        {"shape": (5, 4, 12, 12)},
        {"shape": (1, 4, 3, 12, 12)},
        {"shape": (1, 4, 100)},
        {"sampler_name": "heun"},
    ]
    for number, change in enumerate(changes):
        model = fields(seed=number)
        stock, result = ksampler(model, **change), ksampler(comfy("FastguideSpeed", model=model), **change)
        assert result.passes <= stock.passes / 2, change
        assert distance(result, stock) < 0.01, change


@pytest.mark.parametrize("shape", [(1, 4, 3, 12, 12), (1, 1, 3000)], ids=["video", "packed"])
def test_a_sampler_that_adds_noise_serves_video_and_packed_latents_of_another_length(comfy, shape):
    fast = learned(model := fields(), sampler_name="euler_ancestral", latent_image={"samples": torch.randn(shape)})
    latent = {"samples": torch.randn(*shape[:2], shape[2] + 2, *shape[3:])}
    stock, result = (ksampler(each, sampler_name="euler_ancestral", latent_image=latent) for each in (model, fast))
    assert result.passes <= stock.passes / 2
    assert distance(result, stock) < 0.06


def test_the_custom_sampler_node_shares_a_plan_with_ksampler_and_takes_a_guider_without_cfg(comfy):
    fast = learned(model := fields())
    assert torch.equal(custom(fast).latents, ksampler(fast).latents)
    stock, result = (custom(m, guider=comfy("BasicGuider", model=m, conditioning=prompt(1))) for m in (model, fast))
    assert (stock.passes, result.passes) == (20, 10)
    assert distance(result, stock) < 0.002


def test_a_run_split_over_two_nodes_and_two_models(comfy):
    models = fields(), fields(seed=1)
    fast = [comfy("FastguideSpeed", model=model) for model in models]
    assert torch.equal(split(*fast, seed=0, label=0).latents, split(*models, seed=0, label=0).latents)
    stock, result = split(*models), split(*fast)
    assert result.passes <= stock.passes / 2
    assert distance(result, stock) < 0.002


def test_low_denoise_is_fast_and_no_denoise_changes_nothing(comfy):
    options = {"denoise": 0.3, "latent_image": {"samples": PICTURE}}
    fast = learned(model := fields(), **options)
    stock, result = (ksampler(each, **options) for each in (model, fast))
    assert result.passes <= stock.passes / 2
    assert distance(result, stock) < 0.002
    assert torch.equal(ksampler(fast, **options | {"denoise": 0.0}).latents, PICTURE)


@pytest.mark.parametrize("sampler", ["euler", "euler_ancestral"])
def test_a_mask_keeps_what_lies_outside_it(comfy, sampler):
    mask = (torch.arange(12) < 6).float().expand(1, 1, 12, 12)
    options = {"sampler_name": sampler, "latent_image": {"samples": PICTURE, "noise_mask": mask}}
    fast = learned(model := fields(), sampler_name=sampler)
    stock, result = (ksampler(each, **options) for each in (model, fast))
    assert result.passes <= stock.passes / 2
    assert distance(result, stock) < (0.002 if sampler == "euler" else 0.03)
    torch.testing.assert_close(result.latents[..., 6:], PICTURE[..., 6:])


def switching(comfy, model, kind):
    """The inputs of a run in which something starts or stops."""
    if kind == "ControlNet":
        return {"model": model, "positive": comfy.controlled(prompt(1), torch.full((1, 1, 1, 1), 0.5), 0.22, 0.57)}
    if kind == "prompt":
        first = comfy("ConditioningSetTimestepRange", conditioning=prompt(1), start=0.0, end=0.42)
        second = comfy("ConditioningSetTimestepRange", conditioning=prompt(2), start=0.42, end=1.0)
        return {"model": model, "positive": first + second}
    sigma_start, sigma_end = 0.91, 0.7

    def shifted(executor, x, sigma, *others):
        return executor(x, sigma, *others) + 0.5 * (sigma_end <= sigma[0] <= sigma_start)

    (model := model.clone()).add_wrapper_with_key("predict_noise", "test", shifted)
    return {"model": model}


@pytest.mark.parametrize("kind", ["ControlNet", "prompt", "patch"])
def test_what_starts_and_stops_in_mid_run_is_served_by_a_plain_runs_plan(comfy, kind):
    fast = learned(model := fields())
    stock, result = (ksampler(**switching(comfy, each, kind)) for each in (model, fast))
    assert result.passes <= stock.passes / 2
    # A plan that does not know of the switch is further off than half of the steps are.
    assert distance(result, stock) < distance(ksampler(**switching(comfy, model, kind), steps=10), stock) / 10


def test_a_run_with_such_a_switch_teaches_plain_runs_nothing_and_keeps_its_picture(comfy):
    positive = switching(comfy, model := fields(), "ControlNet")["positive"]
    fast = learned(model, positive=positive)
    before = ksampler(fast, positive=positive)
    assert before.passes == 20
    assert torch.equal(ksampler(fast).latents, ksampler(model).latents)
    assert ksampler(fast).passes == 20
    assert torch.equal(ksampler(fast, positive=positive).latents, before.latents)


def test_other_nodes_cfg_functions_apply_and_are_learned_with(comfy):
    def rescaled(arguments):
        guided = arguments["uncond"].lerp(arguments["cond"], arguments["cond_scale"])
        return guided * (arguments["cond"].std() / guided.std()) ** 2

    def dimmed_early(arguments):
        return arguments["denoised"] * (0.5 if arguments["sigma"][0] > 0.8 else 1)

    functions = {"sampler_cfg_function": rescaled, "sampler_post_cfg_function": [dimmed_early]}
    fast = learned(model := fields())
    assert ksampler(with_options(fast, **functions), seed=0, label=0).passes == 60
    stock, result = (ksampler(with_options(each, **functions)) for each in (model, fast))
    assert result.passes <= stock.passes / 2
    assert distance(result, stock) < 0.005 < distance(ksampler(model), stock) / 10


@pytest.mark.parametrize("sampler", ["euler", "euler_cfg_pp"])
def test_every_step_has_a_preview_near_the_stock_one(comfy, sampler):
    fast, shown = learned(model := fields(), speed=3, sampler_name=sampler), []
    ran = []
    fast.add_wrapper_with_key("predict_noise", "test", lambda executor, *call: ran.append(executor(*call)) or ran[-1])
    for each in (model, fast):
        guider, chosen, sigmas = custom_parts(each, sampler_name=sampler).values()
        noise = torch.randn(PICTURE.shape, generator=torch.manual_seed(1))
        guider.sample(noise, 0 * noise, chosen, sigmas, callback=lambda *preview: shown.append(preview[:2]), seed=0)
    steps, previews = zip(*shown, strict=True)
    stock, ours = torch.stack(previews).flatten(1).chunk(2)
    errors = (ours - stock).norm(dim=1) / stock.norm(dim=1)
    assert steps == (*range(20),) * 2
    assert errors.max() < (0.15 if sampler == "euler" else 0.5)
    assert [any(torch.allclose(output, shown, atol=1e-4) for shown in previews[20:]) for output in ran] == [True] * 6


def test_max_error_outranks_the_speed_and_says_so(comfy, said):
    learned(model := fields())
    stock, result = ksampler(model), ksampler(comfy("FastguideSpeed", model=model, speed=6, max_error=0.002))
    assert stock.passes / 6 < result.passes < stock.passes
    assert distance(result, stock) < 0.002
    assert "to stay within max_error=0.002" in said()


def test_a_speed_of_one_is_stock_and_learns_nothing(comfy, tmp_path):
    stock, result = ksampler(model := fields()), ksampler(comfy("FastguideSpeed", model=model, speed=1))
    assert (result.passes, distance(result, stock), list(tmp_path.iterdir())) == (40, 0, [])


@pytest.mark.parametrize(("known", "call"), [(False, 7), (False, 23), (True, 4)], ids=["learning", "probing", "fast"])
def test_an_interrupted_run_leaves_nothing_behind(comfy, tmp_path, known, call):
    model, states, rows = fields(), [], []
    fast = learned(model) if known else comfy("FastguideSpeed", model=model)
    expected, files = ksampler(fast if known else model), list(tmp_path.rglob("*"))

    def stop(network, inputs):
        states.append(weakref.ref(inputs[0]))
        rows.append(len(inputs[0]))
        if sum(rows) == 4 * call:
            comfy.interrupt()

    with model.model.diffusion_model.network.register_forward_pre_hook(stop), pytest.raises(comfy.Interrupted):
        ksampler(fast)
    gc.collect()
    assert (sum(rows), [state for state in states if state() is not None]) == (4 * call, [])
    assert list(tmp_path.rglob("*")) == files
    assert torch.equal((again := ksampler(fast)).latents, expected.latents)
    assert again.passes == (20 if known else 60)


def test_the_model_that_is_passed_in_stays_as_it_was(comfy):
    stock, before = ksampler(model := fields()), repr((model.model_options, model.wrappers))
    ksampler(learned(comfy("FastguideGuidance", model=model)))
    assert repr((model.model_options, model.wrappers)) == before
    assert ((again := ksampler(model)).passes, distance(again, stock)) == (40, 0)


def test_another_step_cache_is_named_before_any_pass(comfy):
    model = fields()
    with pytest.raises(ValueError, match="Fastguide Speed and easycache both skip steps"):
        comfy("FastguideSpeed", model=comfy("EasyCache", model=model, **CACHE))
    with pytest.raises(ValueError, match="Fastguide Speed and easycache both skip steps"):
        ksampler(comfy("EasyCache", model=comfy("FastguideSpeed", model=model), **CACHE))
    with pytest.raises(ValueError, match="and teacache both"):
        comfy("FastguideSpeed", model=with_options(model, transformer_options={"enable_teacache": True}))
    assert not model.model.diffusion_model.network.rows


@pytest.mark.parametrize("bad", [{"speed": 0.5}, {"speed": float("nan")}, {"max_error": 0}, {"plan": "../absent"}])
def test_bad_inputs_are_named(comfy, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        comfy("FastguideSpeed", model=fields(), **bad)


@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.parametrize("sampler", ["euler", "euler_ancestral"])
def test_a_run_of_a_few_steps_stays_within_max_error(comfy, sampler, steps):
    fast = learned(model := fields(), steps=steps, sampler_name=sampler)
    stock, result = (ksampler(each, steps=steps, sampler_name=sampler) for each in (model, fast))
    assert result.passes <= stock.passes
    assert distance(result, stock) < 0.3
