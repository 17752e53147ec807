"""The user's scheduler takes every step, whichever it is."""

import functools
import inspect
import warnings

import pytest
import torch

import fastguide as fg
from tests.rounding import assert_like_stock

d = pytest.importorskip("diffusers")
from tests.pipelines import zoo  # noqa: E402
from tests.pipelines.test_plans import call, distance, mixture_case  # noqa: E402


class Loop:
    """The least that a pipeline does, for any scheduler that steps on continuous latents."""

    def __init__(self, scheduler):
        self.scheduler, self.unet = scheduler, lambda x, t: 0.8 * x.tanh() + 0.1 * x.roll(1, -1)

    def __call__(self, generator):
        scheduler, names = self.scheduler, inspect.signature(self.scheduler.step).parameters
        options = {"generator": generator} if "generator" in names else {}
        scheduler.set_timesteps(2 if isinstance(scheduler, d.SCMScheduler) else 12)
        x = torch.randn(2, 3, 4, 4, generator=generator) * getattr(self.scheduler, "init_noise_sigma", 1)
        for t in self.scheduler.timesteps:
            seen = self.scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
            x = self.scheduler.step(self.unet(seen, t), t, x, **options)[0]
        return x


def outcome(pipe):
    """The latents, and the states that the call leaves its own generator and the process's in."""
    torch.manual_seed(1)
    return pipe(generator := torch.Generator().manual_seed(0)), generator.get_state(), torch.get_rng_state()


def test_speed_one_and_calibration_are_stock_on_every_scheduler():
    """Those left out cannot run in such a loop at all: they step on tokens, or take further arguments."""
    tested, unplanned = set(), set()
    for name in (name for name in dir(d) if name.endswith("Scheduler")):
        try:
            stock = outcome(pipe := Loop(getattr(d, name)()))
        except Exception:
            continue
        tested.add(name)
        with warnings.catch_warnings(action="ignore"), fg.guide(pipe, speed=1) as report:
            for _ in range(2):
                torch.testing.assert_close(outcome(pipe), stock, atol=0, rtol=0, equal_nan=True, msg=name)
        if not report.plan.samples:
            unplanned.add(name)
            continue
        with fg.guide(pipe, plan=report.plan, speed=2, max_error=float("inf")) as report:
            assert all(map(torch.equal, outcome(pipe)[1:], stock[1:])), name
        assert 0 <= report.error < float("inf"), name
    assert len(tested) >= 30
    assert unplanned == {"IPNDMScheduler"}  # which has no noise levels


@pytest.mark.parametrize("options", [{"omega": 2.0}, {"speed": 2}], ids=str)
@pytest.mark.parametrize("how", ["instance", "class", "subclass"])
def test_a_wrapped_step_runs_once_for_each_step(how, options, monkeypatch):
    case, calls = zoo.case("SD3"), []
    kind = type(case.pipe.scheduler)
    stock = kind.step

    def step(scheduler, *args, **kwargs):
        calls.append(1)
        return stock(scheduler, *args, **kwargs)

    if how == "instance":
        case.pipe.scheduler.step = step.__get__(case.pipe.scheduler)
    elif how == "class":
        monkeypatch.setattr(kind, "step", functools.wraps(stock)(step))
    else:
        case.pipe.scheduler.__class__ = type(kind.__name__, (kind,), {"step": step})
    with fg.guide(case.pipe, **options) as report:
        for _ in range(2):
            call(case)
    assert len(calls) == 24
    assert report.rows == (48 if "omega" in options else 24)


def test_callbacks_see_their_own_steps_latents():
    case = mixture_case("EulerDiscrete")

    def states():
        seen = []
        call(case, steps=24, callback_on_step_end=lambda _, i, t, tensors: seen.append(tensors["latents"]) or tensors)
        return seen

    stock = states()
    with fg.guide(case.pipe, speed=3):
        call(case, 0, 24)
        ours = states()
    assert [min(range(24), key=lambda k: distance(x, stock[k])) for x in ours[:18]] == [*range(18)]


def test_a_pipeline_may_test_the_class_of_its_scheduler():
    model = d.BriaTransformer2DModel(**zoo.FLUX)
    pipe = zoo.tiny.ready(zoo.assembled(d.BriaPipeline, transformer=model, vae=zoo.tiny.vae()))
    pipe.vae.register_to_config(shift_factor=0.0)
    case = zoo.Case(pipe, zoo.embeddings())
    with fg.guide(pipe, omega=fg.Interval(2.0, 0, 1)):
        result = case(normalize=True)
    assert_like_stock(result, lambda: case(guidance_scale=3.0, normalize=True))


def test_the_windows_of_a_panorama_share_their_steps_weight():
    base = zoo.case("SD 1.5")
    parts = {"unet": base.pipe.unet, "scheduler": base.pipe.scheduler, "vae": zoo.tiny.vae()}
    pipe = zoo.tiny.ready(zoo.assembled(d.StableDiffusionPanoramaPipeline, requires_safety_checker=False, **parts))
    pipe.vae_scale_factor, pipe.get_views = 8, lambda *_, **__: [(0, 8, 0, 8), (0, 8, 4, 12)]
    options = {name: value[:1] for name, value in base.options.items() if torch.is_tensor(value)}
    case, weights = zoo.Case(pipe, options | {"height": 64, "width": 96}), [0.0, 3.0, 0.0, 2.0]
    with fg.guide(pipe, omega=zoo.by_step(base, weights)):
        result = case()
    stock = zoo.stock_with(case, [weight for weight in weights for _ in range(2)])
    assert distance(result, stock) < 1e-5
    with pytest.warns(UserWarning, match="more than once for each timestep"), fg.guide(pipe, speed=2):
        results = case(), case()
    assert all(torch.equal(each, case()) for each in results)
