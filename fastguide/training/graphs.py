"""Replaying a whole update, optimisers included, as a CUDA graph."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch

from fastguide.training.objective import Tensors

Update = Callable[[Tensors, Hashable], Tensors]
# Compiling, cuDNN's searches and Adam's state must all happen before capture.
WARMUP_CALLS = 3


class GraphedUpdate:
    """One graph for each phase. The warm-up calls are real updates, so the run is the same as without graphs."""

    def __init__(self, update: Update, device: torch.device) -> None:
        self.update, self.device, self.stream = update, device, torch.cuda.Stream(device)
        self.inputs: Tensors = {}
        self.calls: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensors]] = {}

    def __call__(self, batch: Tensors, phase: Hashable) -> Tensors:
        if not self.inputs:
            self.inputs = {name: torch.empty_like(value) for name, value in batch.items()}
        torch._foreach_copy_(list(self.inputs.values()), [batch[name] for name in self.inputs])
        self.calls[phase] += 1
        with torch.cuda.device(self.device):
            if self.calls[phase] <= WARMUP_CALLS:
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    figures = self.update(self.inputs, phase)
                torch.cuda.current_stream().wait_stream(self.stream)
                return figures
            if phase not in self.graphs:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                    self.graphs[phase] = graph, self.update(self.inputs, phase)
            graph, figures = self.graphs[phase]
            graph.replay()
        return figures
