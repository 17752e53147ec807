"""`speed=` and `max_error=`: learning from one call, calls unlike it, and one plan for a server."""

import copy
import gc
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastguide as fg
from fastguide.hosts.diffusers.watcher import Watched
from tests.reference import random_dial

d = pytest.importorskip("diffusers")
from tests.pipelines import zoo  # noqa: E402
from tests.pipelines.test_plans import calibrated, call, distance, mixture_case  # noqa: E402

STEPS = 24


def mixture():
    return mixture_case("EulerDiscrete")


@pytest.mark.parametrize("name", ["SD3", "Flux", "Z-Image", "Sana", "SDXL ControlNet", "Flux Kontext", "Wan VACE"])
def test_the_first_call_is_stock_and_the_second_is_fast(name):
    case = zoo.case(name)
    with fg.guide(case.pipe) as whole:
        stock = [call(case, seed) for seed in (0, 1)]
    with fg.guide(case.pipe, speed=3) as report:
        assert torch.equal(call(case, 0), stock[0])
        assert (report.rows, report.error) == (1.5 * whole.rows, 0)
        assert report.plan.recordings[0].probed == len(stock[0])
        error = distance(call(case, 1), stock[1])
    assert report.rows <= whole.rows / 3
    assert error / 3 < report.error < 3 * error


@pytest.mark.parametrize("name", ["SD3", "Flux", "Z-Image", "HiDream", "Sana"])
def test_a_probe_measures_what_the_scheduler_would_get(name):
    """The model is made linear in its latents, with a slope of -0.7 in the direction of the data."""
    case = zoo.case(name)

    def linear(model, args, kwargs, output):
        x, sign = args[0] if args else kwargs["hidden_states"], -1 if name in ("Z-Image", "HiDream") else 1
        if name == "Z-Image":
            return ([sign * 0.7 * item for item in x],)
        return (sign * 0.7 * x.repeat(1, 2, 1, 1) if name == "Sana" else sign * 0.7 * x,)

    case.pipe.transformer.register_forward_hook(linear, with_kwargs=True)
    probed = calibrated(case).recordings[0].responses[0, 1::2]
    assert probed[:, 0, 1] / probed[:, 0, 0] == pytest.approx(-0.7, abs=1e-3)


def swap_prompts(pipe, step, timestep, tensors):
    return {"prompt_embeds": tensors["prompt_embeds"].roll(1, 0)} if step == int(0.4 * pipe.num_timesteps) else {}


def differential_mask(pipe, step, timestep, tensors):
    x, (picture, noise) = tensors["latents"], torch.randn(2, *tensors["latents"].shape, generator=torch.manual_seed(5))
    held = torch.linspace(0, 1, x.shape[-1]) > (step + 1) / pipe.num_timesteps
    return {"latents": torch.where(held, (0.5 * picture).lerp(noise, pipe.scheduler.sigmas[step + 1]), x)}


def in_bfloat16(case):
    case.pipe.to(torch.bfloat16)


SWAP = {"callback_on_step_end": swap_prompts, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
# The pipeline, the steps that are recorded, what then happens to it, the call's steps, and its options.
UNUSUAL = {
    "8 steps": (mixture, 8, None, 8, {}),
    "after 4 steps": (mixture, 4, None, STEPS, {}),
    "another prompt": (lambda: zoo.case("SD3"), STEPS, None, STEPS, SWAP),
    "a ControlNet stops": (lambda: zoo.case("Flux ControlNet"), STEPS, None, STEPS, {"control_guidance_end": 0.4}),
    "another boundary": (
        lambda: zoo.case("Wan 2.2"),
        STEPS,
        lambda c: c.pipe.register_to_config(boundary_ratio=0.5),
        STEPS,
        {},
    ),
    "a differential mask": (lambda: zoo.case("SD3"), STEPS, None, STEPS, {"callback_on_step_end": differential_mask}),
    "omega 50": (lambda: zoo.case("Chroma"), STEPS, None, STEPS, {"guidance_scale": 51.0}),
    "200 steps in bf16": (lambda: zoo.case("SD3"), STEPS, in_bfloat16, 200, {}),
}


@pytest.mark.filterwarnings("ignore:this call is too unlike")
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_call_ends_within_the_limit_and_closer_than_as_few_steps(name):
    make, recorded, change, steps, options = UNUSUAL[name]
    plan = calibrated(case := make(), recorded)
    if change:
        change(case)
    with fg.guide(case.pipe) as whole:
        stock = call(case, steps=steps, **options).float()
    with fg.guide(case.pipe, plan=plan, speed=3) as report:
        error = distance(call(case, steps=steps, **options).float(), stock)
    fewer = call(case, steps=min(round(steps * report.rows / whole.rows), steps - 1), **options).float()
    assert error < min(0.3, distance(fewer, stock))
    with fg.guide(case.pipe, plan=plan, speed=3, max_error=math.inf) as report:
        call(case, steps=steps, **options)
    assert report.rows <= whole.rows / 3


def test_max_error_outranks_the_speed_and_alone_asks_for_the_fastest_call():
    case, rows = mixture(), []
    plan, stock = calibrated(case, STEPS), call(case, steps=STEPS)
    for limit in (0.1, 0.01, 0.001):
        with fg.guide(case.pipe, max_error=limit) as report:
            call(case, 0, STEPS)
            assert distance(call(case, steps=STEPS), stock) < 1.5 * limit
        rows.append(report.rows)
    assert rows[0] < rows[1] < rows[2] < 24 * STEPS
    with (
        pytest.warns(UserWarning, match="to stay within") as said,
        fg.guide(case.pipe, plan=plan, speed=6, max_error=0.01),
    ):
        call(case, steps=STEPS), call(case, steps=STEPS)
    assert sum("to stay within" in str(each.message) for each in said) == 1


def test_learning_changes_neither_a_served_call_nor_a_plan_that_was_taken(tmp_path):
    case = mixture()
    with fg.guide(case.pipe, speed=3) as report:
        call(case, 0, STEPS, guidance_scale=2.0)
        served, taken = call(case, steps=30, guidance_scale=6.0), report.plan
        assert report.rows <= 24 * 10
        call(case, 2, 30, guidance_scale=20.0)
        assert len(report.plan.recordings) == 2
        assert torch.equal(call(case, steps=30, guidance_scale=6.0), served)
    taken.save(tmp_path)
    with warnings.catch_warnings(action="ignore"), fg.guide(case.pipe, plan=fg.load_plan(tmp_path)) as report:
        assert torch.equal(call(case, steps=30, guidance_scale=6.0), served)
        call(case, steps=4, guidance_scale=40.0)
    assert len(taken.recordings) == len(report.plan.recordings) == 1


def test_threads_share_a_plan_while_it_learns_and_any_scale_keeps_it_small():
    base = mixture()
    report = fg.enable(base.pipe, speed=2)

    def request(number):
        own = copy.copy(base.pipe)
        own.scheduler = copy.deepcopy(base.pipe.scheduler)
        return call(zoo.Case(own, base.options), number, guidance_scale=3 + number / 10)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(request, range(16)))
    assert (len(report.plan.recordings), report.rows) == (1, 24 * 6)
    fg.disable(base.pipe)
    assert max(distance(result, request(number)) for number, result in enumerate(results)) < 0.1


def test_one_call_serves_every_strength_of_a_learned_schedule():
    case, schedule, plan = zoo.case("SD3"), random_dial(16, shift=3.0).cpu(), fg.Plan()
    for strength in (0.5, 0.55, 0.0, 1.0):
        with fg.guide(case.pipe, omega=schedule.at_strength(strength)) as whole:
            stock = call(case, steps=STEPS)
        with fg.guide(case.pipe, omega=schedule.at_strength(strength), speed=2, calibrate=plan) as report:
            assert distance(call(case, steps=STEPS), stock) < 0.02
        assert strength == 0.5 or report.rows <= whole.rows / 2
    assert plan.samples == 2


@pytest.mark.filterwarnings("ignore:.*to stay within")
@pytest.mark.parametrize(
    "scheduler",
    [d.FlowMatchEulerDiscreteScheduler, lambda: d.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)],
)
def test_a_call_holds_eight_latents_at_most_and_none_afterwards(scheduler):
    case, held = zoo.case("LTX-Video"), []
    case.pipe.scheduler = scheduler()

    def latents(*_):
        alive = [v for v in gc.get_objects() if type(v) in (torch.Tensor, Watched) and v.numel() in (size, 2 * size)]
        held.append(sum({v.untyped_storage().data_ptr(): v.numel() / size for v in alive}.values()))
        return {}

    def at_the_end(pipe, step, *_):
        return latents() if step == STEPS - 1 else {}

    size = call(case).numel()
    gc.collect()
    latents()
    call(case, steps=STEPS, callback_on_step_end=at_the_end)
    with fg.guide(case.pipe, speed=3):
        call(case, 0, STEPS)
        call(case, steps=STEPS, callback_on_step_end=at_the_end)
        latents()
    before, stock, ours, after = held
    assert 4 <= ours - stock <= 8
    assert after == before
