"""`mode="reduce-overhead"`: replays a segment's launches as a CUDA graph.

A launcher takes only sizes and addresses, so a graph is right for any call that has the same ones. Weights
keep their addresses, and in a loop PyTorch's allocator gives large tensors the same ones again. Small inputs
and outputs move about, so they are copied to and from buffers that the graph owns. Results are therefore
ordinary tensors, which no later call overwrites.
"""

import threading
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .calls import Call, Sized, Tensors
from .layouts import span_of

_SMALL_BYTES = 1 << 20
_MOST_GRAPHS, _MOST_SEEN = 32, 256  # for each segment


class Replay(Call):
    """A call that replays CUDA graphs. `fixed` lists the inputs that keep their address, like weights."""

    def __init__(self, *args: Any, fixed: Collection[int]) -> None:
        super().__init__(*args)
        self.fixed = {*fixed, *self.updated}
        self.lock = threading.Lock()
        self.seen: OrderedDict[Any, None] = OrderedDict()
        self.graphs: OrderedDict[Any, _CudaGraph] = OrderedDict()
        self.movable: list[int] | None = None

    def on_the_gpu(self, sized: Sized, tensors: Tensors, addresses: list[int]) -> Tensors:
        if torch.cuda.is_current_stream_capturing():
            return super().on_the_gpu(sized, tensors, addresses)
        if self.movable is None:
            self.movable = [i for i in range(len(tensors)) if i not in self.fixed]
        outputs, arena = self.new_memory(sized)
        everything = [*tensors, *outputs, arena]
        addresses = [*addresses, *(x.data_ptr() for x in (*outputs, arena))]
        inputs = [i for i in self.movable if _is_small(tensors[i])]
        staged = [*inputs, *(i for i in range(len(tensors), len(everything)) if _is_small(everything[i]))]
        places = list(addresses)
        for i in staged:
            places[i] = 0
        key = torch._C._cuda_getCurrentRawStream(self.index), *sized.variables, *places
        with self.lock:
            if key not in self.graphs and key in self.seen:
                self.graphs[key] = _CudaGraph(self, sized, {i: everything[i] for i in staged}, addresses)
                _trim(self.graphs, _MOST_GRAPHS)
                del self.seen[key]
            if key in self.graphs:
                self.graphs.move_to_end(key)
                results = [i for i in staged[len(inputs) :] if everything[i] is not arena]
                self.graphs[key].replay(everything, inputs, results)
                return outputs
            self.seen[key] = None
            _trim(self.seen, _MOST_SEEN)
        self.launch(sized, addresses)
        return outputs


class _CudaGraph:
    def __init__(self, call: Call, sized: Sized, staged: dict[int, Tensor], addresses: list[int]) -> None:
        with torch.inference_mode(False):
            self.buffers = {
                i: x.new_empty_strided(x.shape, x.stride(), device=call.index) for i, x in staged.items()
            }
        addresses = [self.buffers[i].data_ptr() if i in staged else at for i, at in enumerate(addresses)]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                call.launch(sized, addresses)
            finally:
                self.graph.capture_end()

    def replay(self, tensors: Tensors, inputs: list[int], outputs: list[int]) -> None:
        for i in inputs:
            self.buffers[i].copy_(tensors[i])
        self.graph.replay()
        for i in outputs:
            tensors[i].copy_(self.buffers[i])


def _is_small(tensor: Tensor) -> bool:
    """Whether it is worth copying, and can be copied as it is."""
    if tensor.nbytes > _SMALL_BYTES or tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    return 0 not in tensor.stride() and span_of(tensor.shape, tensor.stride()) == tensor.numel()


def _trim(entries: OrderedDict[Any, Any], most: int) -> None:
    while len(entries) > most:
        entries.popitem(last=False)
