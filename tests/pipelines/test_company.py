"""fg.guide beside what users already run: servers, caches, compilers, offloading and callbacks."""

import contextlib
import copy
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastguide as fg
from tests.reference import random_dial
from tests.rounding import assert_like_stock

d = pytest.importorskip("diffusers")
from tests.pipelines import zoo  # noqa: E402

WEIGHTS = [0.0, 3.0, 0.0, 2.0]


def guided(case, omega, **options):
    with fg.guide(case.pipe, omega=omega):
        return case(**options)


def state(pipe):
    parts = pipe.transformer, pipe.scheduler
    return type(pipe), [(id(part), type(part), set(vars(part))) for part in parts]


@pytest.mark.parametrize("name", ["HiDream", "Chroma"])
def test_requests_that_share_a_model_do_not_meet(name):
    """They take turns inside the model, so every pass of one runs while the others are in mid-call."""
    base = zoo.case(name)
    omegas = [None, 2.0, fg.Interval(4.0, 0.05, 0.3), 0.5]

    def request(omega):
        scheduler = type(base.pipe.scheduler).from_config(base.pipe.scheduler.config)
        pipe = copy.copy(base.pipe)
        pipe.scheduler = scheduler
        case = zoo.Case(pipe, base.options)
        return case() if omega is None else guided(case, omega)

    expected, meeting = [request(omega) for omega in omegas], threading.Barrier(len(omegas), timeout=60)
    before, local = state(base.pipe), threading.local()

    def meet(*_):
        local.calls = getattr(local, "calls", 0) + 1
        assert state(base.pipe) == before
        if local.calls <= zoo.STEPS:
            meeting.wait()

    base.pipe.transformer.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(len(omegas)) as pool:
        assert all(map(torch.equal, pool.map(request, omegas), expected))


def test_a_copy_that_outlives_its_block_is_a_pipeline_of_its_own():
    case, copies = zoo.case("Chroma"), []
    stock, expected = case(), guided(case, 1.0)
    guided(case, 9.0, callback_on_step_end=lambda pipe, *_: copies.append(copy.copy(pipe)) or {})
    other = zoo.Case(copies[0], case.options)
    with fg.guide(case.pipe, omega=9.0):
        assert torch.equal(other(), stock)
        assert torch.equal(guided(other, 1.0), expected)


def test_the_pipeline_is_as_before_after_an_error():
    def fail(*_):
        raise KeyError("in a callback")

    case = zoo.case("SD3")
    expected, before = guided(case, 2.0), state(case.pipe)
    with fg.guide(case.pipe, omega=2.0):
        with pytest.raises(KeyError):
            case(callback_on_step_end=fail)
        assert torch.equal(case(), expected)
    with pytest.raises(KeyError):
        guided(case, 2.0, callback_on_step_end=fail)
    assert state(case.pipe) == before


@pytest.mark.parametrize(
    "config",
    [
        lambda: d.FirstBlockCacheConfig(threshold=0.9),
        lambda: d.MagCacheConfig(threshold=0.9, num_inference_steps=4, mag_ratios=[1.0] * 4),
        lambda: d.TaylorSeerCacheConfig(
            cache_interval=2, disable_cache_before_step=1, taylor_factors_dtype=torch.float
        ),
    ],
    ids=["first block", "magnitude", "Taylor"],
)
def test_diffusers_caches_see_every_pass(config):
    case = zoo.case("Flux")
    schedule = zoo.by_step(case, WEIGHTS)
    uncached = guided(case, schedule)
    case.pipe.transformer.enable_cache(config())
    result = guided(case, schedule)
    assert (result - uncached).abs().max() > 1e-3
    assert_like_stock(result, lambda: zoo.stock_with(case, WEIGHTS))


@pytest.mark.parametrize(("name", "separate"), [("Qwen-Image", True), ("Flux", True), ("Flux", False)])
def test_cache_dit_sees_every_pass_or_is_refused(name, separate):
    cache_dit, case = pytest.importorskip("cache_dit"), zoo.case(name)
    model, kind = case.pipe.transformer, type(case.pipe)
    case.pipe.transformer = type(model).from_config(dict(model.config) | {"num_layers": 3}).eval()
    case.pipe.__class__ = type(kind.__name__, (kind,), {})  # cache-dit rewrites the class
    schedule = zoo.by_step(case, WEIGHTS)
    uncached = guided(case, schedule)
    settings = {"max_warmup_steps": 1, "residual_diff_threshold": 0.99, "enable_separate_cfg": separate}
    cache_dit.enable_cache(case.pipe, cache_config=cache_dit.DBCacheConfig(Fn_compute_blocks=1, **settings))
    if not separate:
        with pytest.raises(ValueError, match="enable_separate_cfg=True"):
            guided(case, schedule)
        return
    result = guided(case, schedule)
    assert (result - uncached).abs().max() > 1e-3
    assert_like_stock(result, lambda: zoo.stock_with(case, WEIGHTS))


@pytest.mark.parametrize(("name", "how"), [("SD3", "wrapped"), ("SD3", "in place"), ("Flux", "blocks")])
def test_a_compiled_denoiser_meets_two_batch_sizes(name, how):
    case, schedule = zoo.case(name), random_dial(16, window=0.3, shift=3.0).cpu()
    model = case.pipe.transformer
    with fg.guide(case.pipe, omega=schedule, record=True) as report:
        case(num_inference_steps=8)
    assert any((weights > 0).sum() == 1 for weights in report.weights)
    graphs = []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward, "dynamic": False, "fullgraph": True}
    torch.compiler.reset()
    if how == "wrapped":
        case.pipe.transformer = torch.compile(model, **options)
    else:
        (model if how == "in place" else model.transformer_blocks[0]).compile(**options)
    result = guided(case, schedule, num_inference_steps=8)
    guided(case, torch.tensor([0.0, 1.0]))
    assert len(graphs) == (2 if name == "SD3" else 1)
    with torch.compiler.set_stance("force_eager"):
        assert_like_stock(result, lambda: zoo.stock_with(case, report.weights, num_inference_steps=8))


@pytest.mark.parametrize("name", ["SD3", "Flux"])
@pytest.mark.parametrize("how", ["model", "group"])
def test_offloading(name, how):
    case = zoo.case(name)
    expected, model = guided(case, schedule := fg.Interval(2.0, 0.05, 0.4)), case.pipe.transformer
    if how == "model":
        case.pipe.enable_model_cpu_offload(device="cpu")
    else:
        model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    for _ in range(2):
        with fg.guide(case.pipe, omega=schedule) as report:
            assert torch.equal(case(), expected)
        assert report.rows < 16
    assert case.pipe.transformer is model


@pytest.mark.parametrize("name", ["SD 1.5", "Flux ControlNet", "Flux 2 Klein", "Qwen-Image-Edit", "HiDream"])
def test_embeddings_without_text_encoders(name):
    case = zoo.case(name)
    case = case._replace(options={key: value for key, value in case.options.items() if "negative" not in key})
    assert_like_stock(guided(case, 0), lambda: case(**{case.scale: 1.0}))
    with pytest.raises(ValueError, match="pass negative_prompt_embeds"):
        guided(case, 2.0)


@pytest.mark.parametrize("name", ["SD3", "Z-Image", "Wan 2.1"])
def test_a_callback_sees_the_scale_of_its_step(name):
    case, seen = zoo.case(name), []
    schedule = zoo.by_step(case, WEIGHTS)
    result = guided(case, schedule, callback_on_step_end=lambda pipe, *_: seen.append(pipe.guidance_scale) or {})
    assert seen == [weight + case.offset for weight in WEIGHTS]
    assert torch.equal(result, guided(case, schedule))


@pytest.mark.parametrize("name", ["SD3", "Z-Image"])
def test_a_callback_changes_a_constant_scale_but_not_a_schedule(name):
    def weaken(pipe, step, timestep, tensors):
        pipe._guidance_scale *= 0.75
        return {"latents": tensors["latents"] * 1.1}

    case = zoo.case(name)
    result = guided(case, 5.0, callback_on_step_end=weaken)
    assert_like_stock(result, lambda: case(guidance_scale=5.0 + case.offset, callback_on_step_end=weaken))
    with pytest.raises(ValueError, match="changed guidance_scale"):
        guided(case, fg.Interval(5.0, 0, 1), callback_on_step_end=weaken)


def test_a_callback_switches_guidance_off():
    case = zoo.case("SD 1.5")
    case.options.update({name: value[:1] for name, value in case.options.items() if torch.is_tensor(value)})
    cutoff = d.callbacks.SDCFGCutoffCallback(cutoff_step_ratio=None, cutoff_step_index=1)
    result = guided(case, zoo.by_step(case, WEIGHTS), callback_on_step_end=cutoff)
    assert_like_stock(result, lambda: zoo.stock_with(case, [0.0, 3.0, 0.0, 0.0]))


@pytest.mark.parametrize("omega", [0.0, 3.0])
def test_a_scale_that_is_the_models_input_is_left_alone(omega):
    flux, seen = zoo.tiny.pipeline("flux"), []
    model = type(flux.transformer).from_config(
        dict(flux.transformer.config, _use_default_values=[], in_channels=32, out_channels=16)
    )
    parts = {name: part for name, part in flux.components.items() if name.startswith(("text", "token", "vae", "sched"))}
    pipe = zoo.tiny.ready(d.FluxControlPipeline(**parts, transformer=model))
    model.register_forward_pre_hook(lambda _, __, given: seen.append(float(given["guidance"][0])), with_kwargs=True)
    options = {
        "prompt": "a red cat",
        "control_image": zoo.tiny.picture(0),
        "height": 32,
        "width": 32,
        "max_sequence_length": 12,
    }
    with pytest.raises(TypeError, match="no unconditional pass") if omega else contextlib.nullcontext():
        guided(zoo.Case(pipe, options), omega, guidance_scale=10.0)
    assert set(seen) == {10.0}


@pytest.mark.parametrize("prepared", [True, False])
def test_omega_zero_reads_image_embeddings_as_they_were_prepared(prepared):
    case = zoo.case("SD 1.5")
    case.options.update({name: value[:1] for name, value in case.options.items() if torch.is_tensor(value)})
    case.pipe.unet.register_forward_hook(
        lambda _, __, given, output: (output[0] + given["added_cond_kwargs"]["image_embeds"][0][..., None],),
        with_kwargs=True,
    )
    embeds = torch.randn(2, 1, 1)
    result = guided(case, 0.0, ip_adapter_image_embeds=[embeds if prepared else embeds[1:]])
    assert_like_stock(result, lambda: case(guidance_scale=1.0, ip_adapter_image_embeds=[embeds[1:]]))


@pytest.mark.parametrize("weights", [WEIGHTS, [0.0] * 4], ids=["a schedule", "zero"])
def test_attention_across_frames_gets_the_batch_that_it_assumes(weights):
    module = "diffusers.pipelines.deprecated.text_to_video_synthesis.pipeline_text_to_video_zero"
    case = zoo.case("SD 1.5")
    case.pipe.unet.set_attn_processor(importlib.import_module(module).CrossFrameAttnProcessor(batch_size=2))
    result = guided(case, zoo.by_step(case, weights) if any(weights) else 0.0)
    assert_like_stock(result, lambda: zoo.stock_with(case, weights))
