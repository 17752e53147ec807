"""fg.guide against the stock pipelines."""

import pytest
import torch

import fastguide as fg
from fastguide.pipelines.identity import describe
from fastguide.schedules import Provenance
from tests.reference import random_dial, random_schedule

d = pytest.importorskip("diffusers")
from tests import tiny  # noqa: E402
from tests.tiny import call, stock_scale  # noqa: E402


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def pipe(family):
    return tiny.pipeline(family)


def guided(pipe, omega, rule=None, **options):
    with fg.guide(pipe, omega=omega, rule=rule):
        return call(pipe, **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def test_a_constant_is_the_stock_scale_whatever_scale_is_passed(pipe, family):
    expected, unguided = call(pipe, **stock_scale(family, 3.0)), call(pipe, **stock_scale(family, 0.0))
    assert (expected - unguided).abs().max() > 1e-3
    with fg.guide(pipe, omega=3.0):
        for passed in (0.0, 9.0):
            assert_same(call(pipe, **stock_scale(family, passed)), expected)
    assert_same(guided(pipe, 0), unguided)
    assert torch.equal(call(pipe, **stock_scale(family, 3.0)), expected)


def test_minus_one_follows_the_negative_prompt(pipe, family):
    if family in ("qwen", "sana"):  # one renormalises, the other encodes a negative prompt differently
        one_step = [guided(pipe, omega, num_inference_steps=1) for omega in (-0.5, 0, 0.5)]
        assert (one_step[0] - one_step[1]).flatten() @ (one_step[2] - one_step[1]).flatten() < 0
    else:
        assert_same(guided(pipe, -1.0), call(pipe, ["blurry"] * 2, **stock_scale(family, 0.0)))


@pytest.mark.parametrize("weights", [(0.25, 4.0), (0.0, 2.0)])
def test_a_weight_for_each_prompt_with_several_images(pipe, family, weights):
    several = {"num_videos_per_prompt" if "wan" in family else "num_images_per_prompt": 2}
    expected = [call(pipe, **stock_scale(family, w), **several).chunk(2)[i] for i, w in enumerate(weights)]
    assert_same(guided(pipe, torch.tensor(weights), **several), torch.cat(expected))
    with pytest.raises(ValueError, match="4 weights for 2 prompts"):
        guided(pipe, torch.ones(4), **several)


def test_unguided_steps_run_no_unconditional_pass(pipe):
    rows = []
    for model in (pipe.transformer, getattr(pipe, "transformer_2", None)):
        if model is not None:
            model.register_forward_hook(lambda module, args, output: rows.append(len(output[0])))
    with fg.guide(pipe, omega=3.0, record=True) as report:
        call(pipe)
    start, stop = report.times[1:3]
    rows.clear()
    with fg.guide(pipe, omega=fg.Interval(3.0, start, stop), record=True) as report:
        skipping = call(pipe)
    assert sum(rows) == report.rows == 12
    assert torch.stack(report.weights)[:, 0].tolist() == [0, 3, 3, 0]

    class NeverSkipped(fg.Interval):
        def weight(self, s):
            return super().weight(s) + 1e-20

    assert_same(skipping, guided(pipe, NeverSkipped(3.0, start, stop)))


@pytest.mark.parametrize("make", [random_schedule, random_dial])
def test_a_learned_schedule_treats_each_prompt_as_it_would_alone(pipe, make):
    schedule = make(16).cpu()
    with fg.guide(pipe, omega=schedule, record=True) as report:
        together = call(pipe, num_inference_steps=8)
    assert torch.stack(report.weights).diff(dim=1).abs().max() > 1e-3
    alone = guided(pipe, schedule, prompts=["a red cat"], num_inference_steps=8)
    torch.testing.assert_close(together[:1], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["sd3", "flux", "qwen", "z-image"])
@pytest.mark.parametrize("variant", ["Img2Img", "Inpaint"])
def test_image_to_image_starts_part_way(pipe, family, variant):
    pipe = getattr(d, type(pipe).__name__.replace("Pipeline", f"{variant}Pipeline"))(**pipe.components)
    options = {"image": [tiny.picture(i, (32, 32)) for i in range(2)], "strength": 0.5, "num_inference_steps": 6}
    options |= {"mask_image": tiny.picture(5, (32, 32)).convert("L")} if variant == "Inpaint" else {}
    with fg.guide(pipe, omega=fg.Interval(2.0, 0.0, 1.0), record=True) as report:
        result = call(pipe, **options)
    assert report.times == pytest.approx((1 - pipe.scheduler.sigmas[3:6]).tolist(), abs=1e-6)
    assert_same(result, call(pipe, **options, **stock_scale(family, 2.0)))


@pytest.mark.parametrize("family", ["wan"])
@pytest.mark.parametrize("source", ["image", "video"])
def test_wan_from_an_image_or_a_video(pipe, source):
    parts = {name: part for name, part in pipe.components.items() if part is not None}
    if source == "image":
        parts["transformer"] = type(pipe.transformer).from_config(dict(pipe.transformer.config) | {"in_channels": 12})
        pipe, options = d.WanImageToVideoPipeline(**parts), {"image": tiny.picture(0), "num_frames": 5}
    else:
        pipe, options = d.WanVideoToVideoPipeline(**parts), {"video": [tiny.picture(0)] * 5, "strength": 0.5}
    options |= {"prompts": ["a red cat"], "num_inference_steps": 6}
    assert_same(guided(pipe, fg.Interval(2.0, 0, 1), **options), call(pipe, **options, guidance_scale=3.0))


@pytest.mark.parametrize(
    ("family", "scheduler"),
    [
        ("sd3", lambda: d.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)),
        ("sd3", lambda: d.FlowMatchEulerDiscreteScheduler(invert_sigmas=True)),
        ("sd3", d.FlowMatchHeunDiscreteScheduler),
        ("sana", d.FlowMatchEulerDiscreteScheduler),
        ("wan", d.FlowMatchEulerDiscreteScheduler),
    ],
)
def test_other_schedulers(pipe, family, scheduler):
    pipe.scheduler = scheduler()
    results = []
    for run in (lambda: guided(pipe, fg.Interval(2.0, 0.0, 1.0)), lambda: call(pipe, **stock_scale(family, 2.0))):
        torch.manual_seed(0)
        results.append(run())
    assert_same(*results)


@pytest.mark.parametrize("family", ["sd3"])
def test_the_euler_scheduler_takes_the_fused_step(pipe, monkeypatch):
    monkeypatch.setattr(type(pipe.scheduler), "step", lambda *_, **__: pytest.fail("the stock step ran"))
    guided(pipe, 2.0)
    assert pipe.scheduler.step_index == 4


@pytest.mark.parametrize("family", ["sd3", "flux"])
@pytest.mark.parametrize("how", ["wrapped", "in place", "model offload", "group offload"])
def test_compiled_and_offloaded_transformers(pipe, family, how):
    expected = guided(pipe, schedule := fg.Interval(2.0, 0.05, 0.4))
    torch.compiler.reset()
    if how == "wrapped":
        pipe.transformer = torch.compile(pipe.transformer, backend="eager")
    elif how == "in place":
        pipe.transformer.compile(backend="eager")
    elif how == "model offload":
        pipe.enable_model_cpu_offload(device="cpu")
    else:
        pipe.transformer.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    assert_same(guided(pipe, schedule), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(guided(pipe, schedule), expected)


@pytest.mark.parametrize("family", ["flux", "qwen"])
def test_guidance_is_on_without_a_negative_prompt(pipe, family):
    pipe.tokenizer.chat_template = None
    schedule = random_schedule(16).cpu()
    schedule.provenance = Provenance(negative_prompt="green")
    assert_same(guided(pipe, schedule, negative_prompt=None), guided(pipe, schedule, negative_prompt="green"))
    assert_same(guided(pipe, 2.0, negative_prompt=None), call(pipe, negative_prompt=["", ""], true_cfg_scale=3.0))


def test_the_pipeline_is_as_before_after_an_error(pipe):
    def state():
        return type(pipe), type(pipe.transformer), [set(vars(part)) for part in (pipe.transformer, pipe.scheduler)]

    def fail(*_):
        raise KeyError("in a callback")

    expected, before = guided(pipe, 2.0), state()
    with fg.guide(pipe, omega=2.0):
        with pytest.raises(KeyError):
            call(pipe, callback_on_step_end=fail)
        assert_same(call(pipe), expected)
    with pytest.raises(KeyError), fg.guide(pipe, omega=2.0):
        call(pipe, callback_on_step_end=fail)
    assert state() == before


def test_other_refusals():
    pipe = tiny.pipeline("sd3")
    with pytest.raises(TypeError, match="does not handle Linear"):
        guided(torch.nn.Linear(1, 1), 2.0)
    with fg.guide(pipe, omega=1.0), pytest.raises(RuntimeError, match="already inside"):
        guided(pipe, 2.0)
    schedule = random_schedule(16).cpu()
    schedule.provenance = Provenance(describe(pipe.transformer))
    assert guided(tiny.pipeline("sd3"), schedule).isfinite().all()
    with pytest.raises(ValueError, match="another backbone: this one's class is FluxTransformer2DModel"):
        guided(tiny.pipeline("flux"), schedule)
    pipe.transformer.register_to_config(num_layers=3)
    with pytest.raises(ValueError, match="num_layers is 3, not 2"):
        guided(pipe, schedule)
