"""What `omega` and `rule` mean in fg.guide, against the stock pipelines."""

import pytest
import torch

import fastguide as fg
from fastguide.hosts.diffusers.identity import describe
from fastguide.schedules import Provenance
from tests.reference import random_dial, random_schedule
from tests.rounding import assert_like_stock

d = pytest.importorskip("diffusers")
from tests import tiny  # noqa: E402
from tests.pipelines import zoo  # noqa: E402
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


def stock(pipe, family, omega, **options):
    return lambda: call(pipe, **options, **stock_scale(family, omega))


@pytest.mark.parametrize("family", ["sd3", "flux", "z-image", "wan2.2"])
def test_a_constant_is_the_stock_scale_whatever_scale_is_passed(pipe, family):
    expected, unguided = stock(pipe, family, 3.0)(), stock(pipe, family, 0.0)()
    assert (expected - unguided).abs().max() > 1e-3
    with fg.guide(pipe, omega=3.0):
        result = call(pipe, **stock_scale(family, 0.0))
        second = {"guidance_scale_2": 0.0} if family == "wan2.2" else {}
        assert torch.equal(call(pipe, **stock_scale(family, 9.0), **second), result)
    assert_like_stock(result, stock(pipe, family, 3.0))
    assert_like_stock(guided(pipe, 0), stock(pipe, family, 0.0))
    assert torch.equal(stock(pipe, family, 3.0)(), expected)


@pytest.mark.parametrize("family", ["sd3", "flux", "z-image"])
@pytest.mark.parametrize("omega", [0.0, 3.0])
def test_without_omega_the_calls_own_guidance_stands(pipe, family, omega):
    run = stock(pipe, family, omega)
    with fg.guide(pipe) as report:
        result = run()
    assert torch.equal(result, run())
    assert report.rows == (16 if omega else 8)
    with fg.guide(pipe, rule=fg.ZeroStar(), record=True) as report:
        result = run()
    assert torch.stack(report.weights).unique().tolist() == [omega]
    assert torch.equal(result, guided(pipe, omega, fg.ZeroStar()))


@pytest.mark.parametrize("family", ["sd3", "flux", "z-image"])
def test_minus_one_follows_the_negative_prompt(pipe, family):
    assert_like_stock(guided(pipe, -1.0), stock(pipe, family, 0.0, prompts=["blurry"] * 2))


@pytest.mark.parametrize("family", ["sd3", "qwen", "z-image", "wan"])
def test_a_weight_for_each_prompt_with_several_images(pipe, family):
    several, weights = {"num_videos_per_prompt" if "wan" in family else "num_images_per_prompt": 2}, (0.0, 2.0)
    assert_like_stock(
        guided(pipe, torch.tensor(weights), **several),
        lambda: torch.cat([stock(pipe, family, w, **several)().chunk(2)[i] for i, w in enumerate(weights)]),
    )
    with pytest.raises(ValueError, match="4 weights for 2 prompts"):
        guided(pipe, torch.ones(4), **several)


def test_a_rule_on_noise_predictions_is_the_pipelines_own_rescaling():
    case = zoo.case("SD 1.5")
    with fg.guide(case.pipe, omega=3.0, rule=fg.Rescale(0.7)):
        result = case()
    assert_like_stock(result, lambda: case(guidance_scale=4.0, guidance_rescale=0.7))


@pytest.mark.parametrize("scheduler", [d.DDIMScheduler, d.EulerDiscreteScheduler, d.DPMSolverMultistepScheduler])
def test_the_time_of_a_noise_prediction_is_the_same_under_every_scheduler(scheduler):
    case = zoo.case("SD 1.5 image-to-image")
    case.pipe.scheduler = scheduler(steps_offset=1, timestep_spacing="trailing")
    with fg.guide(case.pipe, omega=1.0, record=True) as report:
        case()
    alphas = case.pipe.scheduler.alphas_cumprod[[499, 374, 249, 124]]
    assert report.times == pytest.approx((alphas.sqrt() / (alphas.sqrt() + (1 - alphas).sqrt())).tolist(), abs=1e-5)
    with pytest.raises(ValueError, match="needs flow-matching sigmas"), fg.guide(case.pipe, omega=random_dial(16)):
        case()


@pytest.mark.parametrize("family", ["sd3", "flux"])
@pytest.mark.parametrize("sigmas", [[1.0, 0.7, 0.7, 0.3], [1.0, 0.5, 0.8, 0.3], [1.0, 0.6, 0.3, 0.0]], ids=str)
def test_sigmas_that_repeat_rise_or_end_early(pipe, family, sigmas):
    assert_like_stock(guided(pipe, fg.Interval(2.0, 0, 1), sigmas=sigmas), stock(pipe, family, 2.0, sigmas=sigmas))
    assert guided(pipe, random_schedule(16).cpu(), sigmas=sigmas).isfinite().all()


@pytest.mark.parametrize("family", ["qwen"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_sigmas_that_are_not_finite_are_refused(pipe):
    pipe.scheduler = d.FlowMatchEulerDiscreteScheduler(shift_terminal=0.02)
    with pytest.raises(ValueError, match="sigmas are not finite"):
        guided(pipe, 2.0, num_inference_steps=1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SD3", {"skip_guidance_layers": [0], "skip_layer_guidance_start": -1, "skip_layer_guidance_stop": 0.6}),
        ("Z-Image", {"cfg_normalization": 1.0}),
    ],
)
def test_a_pipelines_own_additions_to_guidance_are_kept(name, options):
    case, weights = zoo.case(name), [0.0, 3.0, 0.0, 2.0]
    with fg.guide(case.pipe, omega=zoo.by_step(case, weights)):
        result = case(**options)
        assert (result - case()).abs().max() > 1e-3
    assert_like_stock(result, lambda: zoo.stock_with(case, weights, **options))


@pytest.mark.parametrize("family", ["sd3", "qwen", "z-image", "wan2.2"])
@pytest.mark.parametrize("make", [random_schedule, random_dial])
def test_a_learned_schedule_treats_each_prompt_as_it_would_alone(pipe, make):
    schedule = make(16).cpu()
    with fg.guide(pipe, omega=schedule, record=True) as report:
        together = call(pipe, num_inference_steps=8)
    assert torch.stack(report.weights).diff(dim=1).abs().max() > 1e-3
    alone = guided(pipe, schedule, prompts=["a red cat"], num_inference_steps=8)
    torch.testing.assert_close(together[:1], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "variant"), [("sd3", "Img2Img"), ("flux", "Inpaint"), ("qwen", "Inpaint"), ("z-image", "Img2Img")]
)
def test_image_to_image_starts_part_way(pipe, family, variant):
    pipe = getattr(d, type(pipe).__name__.replace("Pipeline", f"{variant}Pipeline"))(**pipe.components)
    options = {"image": [tiny.picture(i, (32, 32)) for i in range(2)], "strength": 0.5, "num_inference_steps": 6}
    options |= {"mask_image": tiny.picture(5, (32, 32)).convert("L")} if variant == "Inpaint" else {}
    with fg.guide(pipe, omega=fg.Interval(2.0, 0.0, 1.0), record=True) as report:
        result = call(pipe, **options)
    assert report.times == pytest.approx((1 - pipe.scheduler.sigmas[3:6]).tolist(), abs=1e-6)
    assert_like_stock(result, stock(pipe, family, 2.0, **options))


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
    assert_like_stock(guided(pipe, fg.Interval(2.0, 0, 1), **options), stock(pipe, "wan", 2.0, **options))


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("SD3", lambda: d.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)),
        ("SD3", lambda: d.FlowMatchEulerDiscreteScheduler(invert_sigmas=True)),
        ("SD3", d.FlowMatchHeunDiscreteScheduler),
        ("Sana", d.FlowMatchEulerDiscreteScheduler),
        ("Wan 2.1", d.FlowMatchEulerDiscreteScheduler),
        ("SD 1.5", lambda: d.PNDMScheduler(skip_prk_steps=True)),
        ("SD 1.5", d.KDPM2AncestralDiscreteScheduler),
    ],
)
def test_other_schedulers(name, scheduler):
    case = zoo.case(name)
    case.pipe.scheduler = scheduler()
    with fg.guide(case.pipe, omega=fg.Interval(2.0, 0.0, 1.0)):
        result = case()
    assert_like_stock(result, lambda: case(guidance_scale=3.0))


@pytest.mark.parametrize("family", ["sd3"])
def test_the_euler_scheduler_takes_the_fused_step(pipe, monkeypatch):
    monkeypatch.setattr(
        "fastguide.hosts.diffusers.scheduler.SchedulerCall.run", lambda _: pytest.fail("the stock step ran")
    )
    guided(pipe, 2.0)
    assert pipe.scheduler.step_index == 4


@pytest.mark.parametrize("family", ["flux", "qwen"])
def test_guidance_is_on_without_a_negative_prompt(pipe, family):
    pipe.tokenizer.chat_template = None
    schedule = random_schedule(16).cpu()
    schedule.provenance = Provenance(negative_prompt="green")
    assert torch.equal(*(guided(pipe, schedule, negative_prompt=negative) for negative in (None, "green")))
    assert_like_stock(guided(pipe, 2.0, negative_prompt=None), stock(pipe, family, 2.0, negative_prompt=["", ""]))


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
