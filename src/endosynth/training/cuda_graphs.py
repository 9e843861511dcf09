"""Capturing a whole training step as a CUDA graph, which removes the cost of launching its kernels one by one."""

import os
from collections import Counter
from collections.abc import Callable, Hashable

import torch

type Losses = dict[str, torch.Tensor]

_WARMUP_STEPS = 3  # ordinary steps before a capture; they create the optimizer state and the cached constants


def are_cuda_graphs_enabled() -> bool:
    return os.environ.get("ENDOSYNTH_CUDA_GRAPHS") == "1"


class StepGraphs:
    """Runs the variants of a step, each from its own graph. `rng` is the step's CUDA generator, seeded beforehand."""

    def __init__(self, device: torch.device, rng: torch.Generator) -> None:
        self.device = device
        self.rng = rng
        self.stream = torch.cuda.Stream(device)  # the default stream cannot be captured
        self.warmup_counts: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Losses]] = {}

    def run_step(self, key: Hashable, step_function: Callable[[], Losses]) -> Losses:
        """Run `step_function` or replay its graph. The function must queue the same kernels for the same `key`."""
        with torch.cuda.device(self.device):
            if self.warmup_counts[key] < _WARMUP_STEPS:
                self.warmup_counts[key] += 1
                return self._run_eagerly(step_function)
            if key not in self.graphs:
                self.graphs[key] = self._capture_graph(step_function)
            graph, losses = self.graphs[key]
            graph.replay()
            return {name: loss.clone() for name, loss in losses.items()}  # the next replay overwrites `losses`

    def _run_eagerly(self, step_function: Callable[[], Losses]) -> Losses:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = step_function()
        torch.cuda.current_stream().wait_stream(self.stream)
        return losses

    def _capture_graph(self, step_function: Callable[[], Losses]) -> tuple[torch.cuda.CUDAGraph, Losses]:
        """Record the kernels without running them."""
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self.rng)
        with torch.cuda.graph(graph, stream=self.stream):
            losses = step_function()
        return graph, losses
