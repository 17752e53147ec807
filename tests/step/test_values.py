"""Values of the step and its statistics, against float64, on every back end."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastguide as fg
from tests.reference import DEVICE, DTYPES, assert_latent, assert_stats, latents, random_schedule, stats64, step64

CALL = {"omega": 3.5, "s": 0.2, "t": 0.45}


def check(x, cond, uncond, backend, omega=3.5, s=0.2, t=0.45):
    expected = step64(x, cond, uncond, omega, s, t)
    out = torch.full_like(x, math.nan)
    result, stats = fg.guided_euler_step(
        x, cond, uncond, omega=omega, s=s, t=t, return_stats=True, out=out, backend=backend
    )
    assert result is out
    assert_latent(result, expected, backend)
    assert_latent(fg.guided_euler_step(x, cond, uncond, omega=omega, s=s, t=t, backend=backend), expected, backend)
    assert_stats(stats, stats64(x, cond, uncond, s, t))
    assert_stats(fg.geometric_stats(x, cond, uncond, s=s, t=t, backend=backend), stats64(x, cond, uncond, s, t))


@pytest.mark.parametrize(
    "shape", [(3,), (2, 1), (2, 4, 8, 8), (1, 300_007), (17, 16_400), (3, 67, 64), (2, 3, 5, 19, 23)]
)
def test_shapes(shape, backend):
    check(*latents(shape), backend)


@pytest.mark.parametrize("velocity_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype, velocity_dtype, backend):
    check(*latents((2, 4, 33, 17), dtype, velocity_dtype), backend)


LAYOUTS = {
    "dense": lambda v: v,
    "channels-last": lambda v: v.contiguous(memory_format=torch.channels_last),
    "half of the channels": lambda v: torch.cat([v, v * math.nan], 1).chunk(2, 1)[0],
    "cropped": lambda v: torch.nn.functional.pad(v, (1, 2, 3, 0), value=math.nan)[..., 3:, 1:-2],
    "every other": lambda v: v.repeat_interleave(2, -1)[..., ::2],
    "expanded batch": lambda v: v[:1].expand_as(v),
    "expanded channels": lambda v: v[:, :1].expand_as(v),
    "batch last": lambda v: v.movedim(0, -1).contiguous().movedim(-1, 0),
}


@pytest.mark.parametrize("which", [(0,), (2,), (0, 1, 2)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, which, backend):
    check(*(LAYOUTS[layout](v) if i in which else v for i, v in enumerate(latents((3, 4, 24, 25)))), backend)


@st.composite
def strided_latents(draw):
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=5))
    torch.manual_seed(draw(st.integers(0, 1000)))
    result = []
    for value in latents(shape):
        strides, extent = [0] * len(shape), 1
        for dim in draw(st.permutations(range(len(shape)))):
            strides[dim] = extent * draw(st.integers(1, 2))
            extent = strides[dim] * shape[dim] + draw(st.integers(0, 3))
        offset = draw(st.integers(0, 9))
        memory = torch.full((extent + offset,), math.nan, dtype=draw(st.sampled_from(DTYPES)), device=DEVICE)
        result.append(memory.as_strided(shape, strides, offset).copy_(value))
    return result


def test_any_rank_stride_alignment_and_dtype(backend):
    @settings(max_examples=12 if DEVICE == "cuda" else 40, derandomize=True, deadline=None, database=None)
    @given(strided_latents())
    def run(operands):
        check(*operands, backend)

    run()


@pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))
def test_tensor_weights_and_times(device, backend):
    operands = latents((3, 3, 40))  # the second axis is as long as the batch, so a wrong broadcast would run
    table = torch.tensor([[0.5, 0.0, 0.3], [-1.0, 0.4, 0.5], [7.0, 0.9, 1.0]], device=device)
    check(*operands, backend, *table.unbind(1))
    check(*operands, backend, *table[0].unbind())
    check(*operands, backend, table[:, 0].bfloat16(), 0, table[:, 2].double())
    check(*operands, backend, torch.tensor([1, 0, 4], device=device), table[:, 1], 1)


@pytest.mark.parametrize("scale", [0.5, 7, torch.tensor([0.0, 4.5])])
def test_diffusers_convention(scale, backend):
    x, cond, uncond = latents((2, 300))
    result, stats = fg.guided_euler_step(
        x, -cond, -uncond, guidance_scale=scale, sigma=0.8, sigma_next=0.55, return_stats=True, backend=backend
    )
    assert_latent(result, step64(x, cond, uncond, scale - 1, 0.2, 0.45))
    assert_stats(stats, stats64(x, cond, uncond, 0.2, 0.45))


def test_large_sigmas_and_backward_steps_are_fine_without_statistics(backend):
    operands = latents((2, 50))
    result = fg.guided_euler_step(*operands, omega=2, sigma=14.0, sigma_next=9.0, backend=backend)
    assert_latent(result, step64(*operands, 2, 14.0, 9.0))
    assert_latent(
        fg.guided_euler_step(*operands, omega=2, s=0.5, t=0.2, backend=backend), step64(*operands, 2, 0.5, 0.2)
    )


def test_tiny_steps_next_to_the_data(backend):
    check(*latents((2, 50)), backend, s=0.99999, t=0.999991)
    check(*latents((2, 50)), backend, s=0.99999, t=torch.ones(2, device=DEVICE))


def test_nearly_equal_velocities(backend):
    x, cond, noise = latents((2, 20_000))
    check(x, cond, cond + 1e-6 * noise, backend)


def test_fp16_norms_do_not_overflow(backend):
    check(*(200 * v for v in latents((2, 5000), torch.float16)), backend)


def test_zero_vectors_give_finite_statistics(backend):
    x, cond, _ = latents((2, 50))
    for operands in [(x, cond, cond), (0 * x, cond, x), (0 * x, 0 * x, 0 * x)]:
        stats = fg.geometric_stats(*operands, s=0.0, t=1.0, backend=backend)
        assert stats.isfinite().all()
        assert (stats[:, 2] == 0).all()


@pytest.mark.parametrize("level", [0.0, 0.1, 2.0])
def test_rescale_leaves_alone_a_guided_velocity_that_is_flat_up_to_rounding(level, backend):
    x, cond, _ = latents((2, 5000))
    uncond = ((1 + CALL["omega"]) * cond - level) / CALL["omega"]
    result = fg.guided_euler_step(x, cond, uncond, **CALL, rule=fg.Rescale(0.7), backend=backend)
    assert_latent(result, x.double() + 0.25 * level)


def test_a_nan_stays_in_its_sample_and_its_call(backend):
    x, cond, uncond = latents((3, 5000))
    clean = fg.guided_euler_step(x, cond, uncond, **CALL, return_stats=True, backend=backend)
    poisoned = cond.clone()
    poisoned[1, 7] = math.nan
    result, stats = fg.guided_euler_step(x, poisoned, uncond, **CALL, return_stats=True, backend=backend)
    assert stats[1, :3].isnan().all()
    assert torch.equal(result[::2], clean[0][::2])
    assert torch.equal(stats[::2], clean[1][::2])
    assert torch.equal(fg.guided_euler_step(x, cond, uncond, **CALL, return_stats=True, backend=backend)[1], clean[1])


@pytest.mark.parametrize("target", range(3))
def test_out_is_an_input(target, backend):
    operands = latents((2, 5000))
    expected, expected_stats = step64(*operands, **CALL), stats64(*operands, 0.2, 0.45)
    _, stats = fg.guided_euler_step(*operands, **CALL, return_stats=True, out=operands[target], backend=backend)
    assert_latent(operands[target], expected)
    assert_stats(stats, expected_stats)


@pytest.mark.parametrize("shift", [-3, 3, 5000])
def test_out_partly_overlaps_an_input(shift, backend):
    x, cond, uncond = latents((2, 5000))
    memory = torch.zeros(20_003, device=DEVICE)
    cond = memory[3:10_003].view(2, -1).copy_(cond)
    expected = step64(x, cond, uncond, **CALL)
    out = memory[3 + shift : 10_003 + shift].view(2, -1)
    assert_latent(fg.guided_euler_step(x, cond, uncond, **CALL, out=out, backend=backend), expected)
    assert_latent(out, expected)


def test_inputs_are_unchanged_and_the_layout_is_kept(backend):
    operands = [LAYOUTS["channels-last"](v) for v in latents((2, 4, 5, 6))]
    before = [v.clone() for v in operands]
    assert fg.guided_euler_step(*operands, **CALL, backend=backend).stride() == operands[0].stride()
    assert all(map(torch.equal, operands, before))


@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 0)])
def test_empty(shape, backend):
    result, stats = fg.guided_euler_step(*latents(shape), **CALL, return_stats=True, backend=backend)
    assert result.shape == shape
    assert stats.shape == (shape[0], 5)


def test_autocast_and_inference_mode_change_nothing(backend):
    operands = latents((2, 20_000))
    with torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode():
        check(*operands, backend)
    check(*operands, backend)


@pytest.fixture
def compiled_backend(backend):
    if backend == "triton" and DEVICE == "cpu":
        pytest.skip("too large for Triton's interpreter")
    return backend


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 1_100_001), (45, 3, 16_001)])
def test_large_latents(shape, dtype, compiled_backend):
    operands, s = latents(shape, dtype), torch.rand(shape[0], device=DEVICE) / 4
    check(*operands, compiled_backend, omega=8 * s, s=s)
    bound = random_schedule().bind(torch.randn(1, 12, device=DEVICE))
    omega = bound.weight(operands[0], stats64(*operands, s, 0.5))
    result = fg.guided_euler_step(*operands, omega=bound, s=s, t=0.5, backend=compiled_backend)
    assert_latent(result, step64(*operands, omega, s, 0.5))


def test_a_batch_over_65535(compiled_backend):
    check(*latents((70_000, 3)), compiled_backend)


def test_two_threads_at_once(compiled_backend):
    bound = random_schedule().bind(torch.randn(4, 12, device=DEVICE))
    inputs = [latents((4, 20_000)) for _ in range(40)]

    def step(operands):
        return fg.guided_euler_step(*operands, omega=bound, s=0.2, t=0.45, return_stats=True, backend=compiled_backend)

    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(step, inputs)), list(map(step, inputs)))


def test_a_schedule_never_takes_a_large_sigma_on_the_device_for_no_guidance():
    x = torch.ones(2, 3, device=DEVICE)
    step = torch.compile(fg.guided_euler_step, backend="eager")  # which, like a GPU, hides the values from the checks
    sigma = torch.tensor([0.5, 14.0], device=DEVICE)
    result = step(x, x, 0 * x, omega=fg.Interval(2, 0, 1), sigma=sigma, sigma_next=0.25)
    assert result[0].tolist() == [0.25] * 3
    assert result[1].isnan().all()
