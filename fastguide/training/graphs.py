"""Replaying a whole update, optimisers included, as a CUDA graph."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch

from fastguide.training.objective import Batch, Tensors

Update = Callable[[Batch, Hashable], Tensors]
# Compiling, cuDNN's searches and Adam's state must all happen before capture.
WARMUP_CALLS = 3


class GraphedUpdate:
    """One graph for each phase. The warm-up calls are real updates, so the run is the same as without graphs."""

    def __init__(self, update: Update, device: torch.device) -> None:
        self.update, self.device, self.stream = update, device, torch.cuda.Stream(device)
        self.pool = (
            torch.cuda.graph_pool_handle()
        )  # one for all phases: a graph's figures are read before the next runs
        self.inputs: Batch = ()
        self.calls: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensors]] = {}

    def _capture(self, phase: Hashable) -> tuple[torch.cuda.CUDAGraph, Tensors]:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                return graph, self.update(self.inputs, phase)
        except RuntimeError as error:
            raise RuntimeError(
                "the update could not be captured as a CUDA graph: train with cuda_graph=False, "
                f"or --no-cuda-graph on the command line ({error})"
            ) from error

    def __call__(self, batch: Batch, phase: Hashable) -> Tensors:
        if not self.inputs:
            self.inputs = type(batch)(*map(torch.empty_like, batch))
        torch._foreach_copy_(self.inputs, batch)
        self.calls[phase] += 1
        with torch.cuda.device(self.device):
            if self.calls[phase] <= WARMUP_CALLS:
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    figures = self.update(self.inputs, phase)
                torch.cuda.current_stream().wait_stream(self.stream)
                return figures
            if phase not in self.graphs:
                self.graphs[phase] = self._capture(phase)
            graph, figures = self.graphs[phase]
            graph.replay()
        return figures
