import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fastguide.training.settings import OBJECTIVES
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
    compiled = PROBLEM.train(compile=True, device=DEVICE, **options)
    assert counter.frame_count == (3 if objective == "gan" else 1)
    eager = PROBLEM.train(device=DEVICE, **options)
    torch.testing.assert_close(PROBLEM.errors(compiled), PROBLEM.errors(eager), atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_cuda_graphs_follow_the_eager_run(compile):
    logs = [], []
    for log, options in zip(logs, [{}, {"compile": compile, "cuda_graph": True}], strict=True):
        common = {"objective": "gan", "steps": 24, "batch_size": 8, "critic_lr": 1e-4, "device": "cuda"}
        PROBLEM.train(on_step=lambda figures, _, log=log: log.append(figures), **common, **options)
    torch.testing.assert_close(logs[1], logs[0], atol=1e-3, rtol=1e-3)
