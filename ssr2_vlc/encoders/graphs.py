"""CUDA graphs: a frozen trunk's hundreds of kernels, launched as one."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

WARM_UP = 2  # ordinary calls of a shape, before it is captured


class Graphs:
    """function(*inputs), as one captured graph for each shape that recurs. The function must not wait for the GPU."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self._calls: Counter[Any] = Counter()
        self._captured: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(x.shape for x in inputs)
        self._calls[shapes] += 1
        if self._calls[shapes] <= WARM_UP:
            return self.function(*inputs)
        if shapes not in self._captured:
            self._captured[shapes] = self._capture([x.clone() for x in inputs])

        graph, static_inputs, output = self._captured[shapes]
        for static, x in zip(static_inputs, inputs, strict=True):
            static.copy_(x)
        graph.replay()
        return output.clone()  # the next replay of any of the graphs may overwrite it

    def _capture(self, inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other, _, _ in self._captured.values()), None)
        # Only this thread is restricted, since the loader's pins memory meanwhile.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            output = self.function(*inputs)
        return graph, inputs, output
