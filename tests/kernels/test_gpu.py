"""What only a GPU can show: graphs, streams, races and very large tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastguide as fg
from tests.reference import assert_latent, assert_stats, latents, random_schedule, stats64, step64

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["given", "rule", "learned"])
def step(request):
    options = {"omega": 3.0, "return_stats": True, "rule": fg.Rescale(0.7) if request.param == "rule" else None}
    if request.param == "learned":
        options["omega"] = random_schedule().bind(torch.randn(1, 12, device="cuda"))
    return lambda *operands, s=0.25, t=0.5, **more: fg.guided_euler_step(*operands, s=s, t=t, **options | more)


def assert_same(actual, expected):
    assert all(map(torch.equal, actual, expected))


def test_a_graph_follows_its_inputs_and_times(step):
    operands, (s, t) = latents((2, 16, 64, 64)), torch.tensor([0.25, 0.5], device="cuda")
    step(*operands, s=s, t=t)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(*operands, s=s, t=t)
    for _ in range(3):
        operands[1].normal_()
        t += 0.1
        graph.replay()
        assert_same(captured, step(*operands, s=s, t=t))


def test_reduce_overhead_mode(step):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        operands = latents((2, 4096))
        torch.testing.assert_close(compiled(*operands), step(*operands), atol=1e-4, rtol=1e-4)


def test_never_synchronises_and_allocates_only_its_results(step):
    operands, (s, t) = latents((2, 4096)), torch.tensor([0.25, 0.5], device="cuda")
    step(*operands, s=s, t=t)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(*operands, s=s, t=t)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 2


def test_ten_thousand_repeats_give_the_same_bits(step):
    problems = [latents((1, 1_500_000), torch.bfloat16) for _ in range(2)]  # alternated, so that stale sums would show
    firsts, changed = [step(*operands) for operands in problems], torch.zeros((), dtype=torch.bool, device="cuda")
    for i in range(10_000):
        for actual, expected in zip(step(*problems[i % 2]), firsts[i % 2], strict=True):
            changed |= (actual != expected).any()
    assert not changed


@pytest.mark.parametrize("own_stream", [False, True])
def test_two_threads_at_once(step, own_stream):
    problems = [latents((3, 500_000)) for _ in range(2)]
    expected = [step(*operands) for operands in problems]
    torch.cuda.synchronize()

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            for result in [step(*problems[i]) for _ in range(200)]:
                assert_same(result, expected[i])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))


def test_many_small_samples(step):
    operands = latents((70_000, 8))
    torch.testing.assert_close(step(*operands), step(*operands, backend="torch"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(1, 2**31 + 4096), (3, 2**30)])
def test_over_two_to_the_31_elements(shape):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    x, cond = (torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    tail = x[:, -4096:].normal_(), cond[:, -4096:].normal_(), x[:, -4096:]
    result, stats = fg.guided_euler_step(x, cond, x, omega=2.0, s=0.25, t=0.5, return_stats=True)
    assert_latent(result[:, -4096:], step64(*tail, 2.0, 0.25, 0.5))
    assert_stats(stats, stats64(*tail, 0.25, 0.5))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    operands = [v.to("cuda:1") for v in latents((2, 4096))]
    assert_latent(fg.guided_euler_step(*operands, omega=2.0, s=0.25, t=0.5), step64(*operands, 2.0, 0.25, 0.5))
