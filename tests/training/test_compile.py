import contextlib
import functools
from unittest.mock import MagicMock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fastguide.training.graphs import WARMUP_CALLS, GraphedUpdate
from fastguide.training.settings import DEFAULT_OBJECTIVE, OBJECTIVES
from tests.reference import DEVICE
from tests.training.rig import PROBLEM, draw, make


@pytest.fixture(autouse=True)
def _fresh_compiler_in_full_precision():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def test_inductor_gives_eager_losses_and_gradients():
    results = []
    for compile in (False, True):
        gan = make("gan", compile, DEVICE)
        figures = gan.update(draw(gan), (True, True))
        results.append(
            (figures, [torch.cat([p.grad.flatten() for p in o.parameters]) for o in gan.optimisers.values()])
        )
    torch.testing.assert_close(results[1][0], results[0][0])
    for compiled, eager in zip(results[1][1], results[0][1], strict=True):
        assert (compiled - eager).norm() < 1e-4 * eager.norm()


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_loss_compiles_whole_and_once(objective, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    options = {"objective": objective, "reward": PROBLEM.reward, "steps": 12, "batch_size": 8, "sampling_steps": 4}
    compiled = PROBLEM.train(compile=True, cuda_graph=False, device=DEVICE, **options)
    assert counter.frame_count == {"gan": 4 if DEVICE == "cpu" else 5, "rollout": 1}.get(objective, 2)
    eager = PROBLEM.train(device=DEVICE, **options)
    torch.testing.assert_close(PROBLEM.errors(compiled), PROBLEM.errors(eager), atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("objective", sorted(OBJECTIVES, key=lambda name: name != DEFAULT_OBJECTIVE))
def test_a_replayed_run_follows_the_run_without_graphs(objective, compile, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    options = {"objective": objective, "reward": PROBLEM.reward, "steps": 24, "batch_size": 8, "sampling_steps": 4}
    options |= {"gan": {"critic_lr": 1e-4, "head_start": 0.0}, "rollout": {"probe_size": 16, "reference_size": 64}}.get(
        objective, {}
    )

    def run(**switch):
        log = []
        PROBLEM.train(
            on_step=lambda figures, _: log.append(figures), compile=compile, device=DEVICE, **options, **switch
        )
        return log

    plain = run(cuda_graph=False)
    assert not replays
    replayed = run() if compile else run(cuda_graph=True)
    assert len(replays) == 24 - WARMUP_CALLS * (2 if objective == "gan" else 1)  # with and without R1
    torch.testing.assert_close(replayed, plain, atol=1e-3, rtol=1e-3)


def test_a_failed_capture_names_the_way_out(monkeypatch):
    mmd = make("mmd-sc")
    mmd.captured, cuda = True, MagicMock()
    cuda.graph.side_effect = RuntimeError("operation not permitted")
    cuda.device = cuda.stream = contextlib.nullcontext
    monkeypatch.setattr(torch, "cuda", cuda)
    update, batch = GraphedUpdate(lambda *_: {}, mmd.task.device), draw(mmd)
    for _ in range(WARMUP_CALLS):
        update(batch, None)
    with pytest.raises(RuntimeError, match=r"cuda_graph=False, or --no-cuda-graph .*operation not permitted"):
        update(batch, None)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_batch_for_a_graph_has_no_autograd_history_and_gives_the_same_gradient(objective):
    """History from before a capture would tie the backward pass to a stream that is not being captured."""
    gradients = []
    for captured in (False, True):
        made = make(objective, sampling_steps=4, **({"probe_size": 8} if objective == "rollout" else {}))
        made.captured = captured
        batch = draw(made)
        made.update(batch, made.phase(0))
        gradients.append(made.schedule.weights.grad)
    assert not any(value.requires_grad for value in batch)
    torch.testing.assert_close(*gradients)
