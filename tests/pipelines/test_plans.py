"""Plans in diffusers pipelines, on other noise than they recorded. Closeness is judged against half the steps."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fastguide as fg
from fastguide.hosts.diffusers.identity import denoisers
from fastguide.step.table import MODULES
from tests.plans import flows
from tests.reference import random_dial

d = pytest.importorskip("diffusers")
from tests import tiny  # noqa: E402
from tests.pipelines import test_guider, zoo  # noqa: E402

STEPS = 12


def distance(a, b):
    return float((a - b).norm() / b.norm())


def call(case, seed=1, steps=STEPS, **options):
    return case(num_inference_steps=steps, generator=torch.Generator().manual_seed(seed), **options)


def calibrated(case, steps=STEPS, **guidance):
    with fg.guide(case.pipe, calibrate=(plan := fg.Plan()), **guidance):
        call(case, 0, steps)
    return plan


def lead(case, steps=STEPS, plan=None, **guidance):
    """The error of half the steps over the plan's."""
    plan = plan or calibrated(case, steps, **guidance)
    with fg.guide(case.pipe, **guidance) as whole:
        fewer, stock = call(case, steps=steps // 2), call(case, steps=steps)
    with fg.guide(case.pipe, plan=plan, **guidance) as report:
        ours = call(case, steps=steps)
    passes = whole.rows or 2 * steps  # which a pipeline's own guider does not report
    assert 0.35 * passes < report.rows <= passes / 2
    return distance(fewer, stock) / distance(ours, stock)


FAMILIES = [
    "SD3",
    "Flux ControlNet",
    "Qwen-Image",
    "Z-Image",
    "Wan 2.2",
    "LTX-Video",
    "SDXL",
    "Lumina 2",
    "PixArt-Sigma",
]


@pytest.mark.parametrize("name", FAMILIES)
def test_families(name):
    assert lead(zoo.case(name), omega=2.0) > 1.2


class MixtureUnet(d.ModelMixin, d.ConfigMixin):
    """The exact noise or v prediction for the mixture, whose class is the start of the prompt's first token."""

    config_name = "config.json"

    @d.configuration_utils.register_to_config
    def __init__(self, prediction="epsilon", in_channels=4, sample_size=4, time_cond_proj_dim=None):
        super().__init__()
        self.register_buffer("alphas", d.DDIMScheduler(**SD).alphas_cumprod)

    def forward(self, sample, timestep, encoder_hidden_states, **_):
        low = timestep.long().clamp(max=998)
        alpha = self.alphas[low].lerp(self.alphas[low + 1], (timestep - low).float())
        signal, noise, x = alpha.sqrt(), (1 - alpha).sqrt(), sample.flatten(1)
        s, flow = signal / (signal + noise), x / (signal + noise)
        velocity = F.pad(flows.mixture(flow[:, : flows.SIZE], s.expand(len(x)), encoder_hidden_states[:, 0]), (0, 16))
        epsilon, data = flow - s * velocity, flow + (1 - s) * velocity
        return ((epsilon if self.config.prediction == "epsilon" else signal * epsilon - noise * data).view_as(sample),)


SD = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}


def mixture_case(scheduler="DDIM", kind=d.StableDiffusionPipeline, options=(), **config):
    config = ({"clip_sample": False} if scheduler in ("DDIM", "DDPM") else {}) | config
    parts = {"scheduler": getattr(d, f"{scheduler}Scheduler")(**SD | config), "vae": tiny.vae()}
    unet = MixtureUnet(config.get("prediction_type", "epsilon"))
    pipe = tiny.ready(zoo.assembled(kind, unet=unet, requires_safety_checker=False, **parts))
    prompts = flows.problem(12, 0)[1][:, None]
    given = {"prompt_embeds": prompts, "negative_prompt_embeds": 0 * prompts, "guidance_scale": 4.0}
    return zoo.Case(pipe, given | dict(options))


@pytest.mark.parametrize(
    ("scheduler", "config"),
    [
        ("DDIM", {}),
        ("EulerDiscrete", {}),
        ("EulerDiscrete", {"prediction_type": "v_prediction"}),
        ("DPMSolverMultistep", {}),
        ("DPMSolverMultistep", {"use_karras_sigmas": True}),
        ("UniPCMultistep", {}),
        ("HeunDiscrete", {}),
        ("PNDM", {"skip_prk_steps": True}),
        ("KDPM2Discrete", {}),
        ("LMSDiscrete", {}),
        ("DEISMultistep", {"solver_order": 3}),
        ("DDIM", {"clip_sample": True, "clip_sample_range": 2.0}),
        ("EulerAncestralDiscrete", {}),
        ("DDPM", {}),
        ("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++"}),
        ("SASolver", {}),
    ],
    ids=str,
)
def test_schedulers(scheduler, config):
    assert lead(mixture_case(scheduler, **config), steps=24) > 2


def test_one_plan_serves_another_scheduler_an_interval_and_image_to_image():
    plan = calibrated(mixture_case("EulerDiscrete"), 30)
    assert lead(mixture_case("DDIM"), 30, plan) > 2
    assert lead(mixture_case("EulerDiscrete"), 30, plan, omega=fg.Interval(3.0, 0.2, 0.6)) > 2
    image = {"image": call(mixture_case(), 2), "strength": 0.6}
    assert lead(mixture_case("DDIM", d.StableDiffusionImg2ImgPipeline, image), 30, plan) > 2


def test_inpainting_keeps_what_it_must():
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., 8:] = 1
    image = call(mixture_case(), 2)
    options = {"image": torch.rand(1, 3, 16, 16), "mask_image": mask, "height": 16, "width": 16}
    case = mixture_case("EulerDiscrete", d.StableDiffusionInpaintPipeline, options)
    case.pipe._encode_vae_image = lambda *_, **__: image  # latents that the model could have made
    plan = calibrated(case, 24)
    assert lead(case, 24, plan) > 2
    with fg.guide(case.pipe, plan=plan):
        ours = call(case, steps=24)
    assert torch.equal(ours[..., :2], image[..., :2])


def test_calibration_is_the_ordinary_call_for_its_caller():
    case, seen = mixture_case("DPMSolverMultistep"), []

    def twice():
        generator = torch.Generator().manual_seed(0)
        options = {"generator": generator, "callback_on_step_end": lambda _, i, t, tensors: seen.append(i) or tensors}
        return torch.stack([case(num_inference_steps=STEPS, **options) for _ in range(2)])

    stock = twice()
    with fg.guide(case.pipe, calibrate=(plan := fg.Plan())) as report:
        assert distance(twice(), stock) < 1e-5
    assert seen == [*range(STEPS)] * 4
    assert (plan.samples, plan.recordings[0].probed, report.rows) == (24, 12, 24 * STEPS)


def test_a_model_without_guidance_and_its_controlnet_skip_whole_steps():
    case = zoo.case("Flux ControlNet")
    case = zoo.Case(case.pipe, {name: value for name, value in case.options.items() if "negative" not in name})
    plan = calibrated(case)
    assert lead(case, plan=plan) > 1.2
    batches = zoo.count_samples(case.pipe.transformer, case.pipe.controlnet)
    with fg.guide(case.pipe, plan=plan.at_speed(3)):
        call(case)
    assert batches == [2] * 2 * (STEPS // 3)


def test_half_precision():
    case = zoo.case("SD3")
    case.pipe.to(torch.bfloat16)
    assert lead(case) > 1.2


@pytest.mark.parametrize("omega", [None, fg.Interval(3.0, 0.0, 0.3)], ids=["its own guider", "ours"])
def test_a_modular_pipeline(omega):
    pipe, _ = test_guider.modular("qwen")
    options = {"prompt": ["a red cat"], "negative_prompt": ["blurry"], "height": 32, "width": 32, "output": "latents"}
    assert (
        lead(type("Case", (), {"pipe": pipe, "__call__": lambda _, **more: pipe(**options, **more)})(), omega=omega)
        > 1.2
    )


def test_a_modular_pipeline_tells_schedules_apart_by_what_they_are():
    pipe, _ = test_guider.modular("qwen")
    options = {"prompt": ["a red cat"], "negative_prompt": ["blurry"], "height": 32, "width": 32, "output": "latents"}
    first, second = random_dial(16).cpu(), random_dial(16).cpu()

    def rows(omega, **plans):
        with fg.guide(pipe, omega=omega, **plans) as report:
            pipe(num_inference_steps=STEPS, **options)
        return report.rows

    for omega in (lambda s: 1 + s, first):
        rows(omega, calibrate=(plan := fg.Plan()))
        equal = copy.deepcopy(first) if omega is first else lambda s: s + 1
        assert rows(equal, plan=plan) <= rows(equal) / 2
    with pytest.warns(UserWarning, match="no call with this learned schedule"):
        assert rows(second, plan=plan) == rows(second)


def ltx_from_a_condition():
    base = zoo.case("LTX-Video")

    class PerToken(d.LTXPipeline):
        """The loop of LTXConditionPipeline, without its VAE: the first tokens are given, and do not move."""

        def __call__(self, prompt_embeds, prompt_attention_mask, num_inference_steps, generator, **_):
            x, moves = torch.randn(2, 18, 4, generator=generator), torch.arange(18) >= 9
            self.scheduler.set_timesteps(num_inference_steps)
            for t in self.scheduler.timesteps:
                times = (t * moves).expand(2, -1)
                with torch.no_grad():
                    v = self.transformer(x, prompt_embeds, times, prompt_attention_mask, 2, 3, 3, return_dict=False)[0]
                x = self.scheduler.step(-v, t, x, per_token_timesteps=times, return_dict=False)[0]
            return (x,)

    base.pipe.__class__ = PerToken
    return base


def one_prompt(case):
    return zoo.Case(case.pipe, {k: v[:1] if torch.is_tensor(v) else v for k, v in case.options.items()})


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (lambda: zoo.case("SDXL"), {"denoising_end": 0.6}),
        (lambda: zoo.case("Wan 2.2"), {"guidance_scale": 4.0, "guidance_scale_2": 3.0}),
        (lambda: one_prompt(zoo.case("SD 1.5")), {"callback_on_step_end": d.callbacks.SDCFGCutoffCallback(0.5)}),
        (ltx_from_a_condition, {}),
    ],
    ids=["an early end", "two scales", "a cut-off", "a time for each token"],
)
@pytest.mark.filterwarnings("error:fastguide", "error:this call")
def test_what_the_pipeline_does_around_its_steps_needs_no_refusal(case, options):
    case = case()
    fewer, calls = call(case, steps=10, **options), zoo.count_samples(*denoisers(case.pipe))
    stock, whole = call(case, steps=20, **options), len(calls)
    with fg.guide(case.pipe, speed=2):
        call(case, 0, 20, **options)
        calls.clear()
        ours = call(case, steps=20, **options)
    assert len(calls) <= whole / 2
    assert 2 * distance(ours, stock) < distance(fewer, stock)


def test_the_pretrained_model_under_ddim_with_its_own_clipping(monkeypatch):
    pipe, shapes, step = d.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32"), [], MODULES["cpu"].step
    pipe.set_progress_bar_config(disable=True)
    assert pipe.scheduler.config.clip_sample

    def picture(seed, steps=18):
        options = {"generator": torch.Generator().manual_seed(seed), "output_type": "np"}
        return torch.from_numpy(pipe(num_inference_steps=steps, **options).images)

    stock, fewer = picture(1), picture(1, 9)
    with fg.guide(pipe, speed=2) as report:
        picture(0)
        monkeypatch.setattr(MODULES["cpu"], "step", lambda o, private: shapes.append(o.cond.shape) or step(o, private))
        ours = picture(1)
    assert (report.rows, shapes.count((1, 3, 32, 32))) == (9, 18)
    assert 4 * distance(ours, stock) < distance(fewer, stock)


def test_another_backbone_and_a_cache_are_refused():
    plan = calibrated(zoo.case("SDXL"), 6)
    flux = zoo.case("Flux")
    with pytest.raises(ValueError, match="calibrated for another backbone"), fg.guide(flux.pipe, plan=plan):
        pass
    flux.pipe.transformer.enable_cache(d.FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="a cache in the model"):
        calibrated(flux)
