"""Calls a segment's launcher on PyTorch's tensors, with PyTorch's memory and on its current stream."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import tvm
import tvm_ffi
from torch._C._dynamo import guards

from ..core.arch import MAX_ACCESS_BYTES
from ..core.errors import MemaccessError, SimulationError
from ..runtime.launchers import Launcher
from .layouts import Layout, laid_out
from .segments import Interface

Tensors = Sequence[torch.Tensor]

_address = torch.Tensor.data_ptr
_NO_ARENA = guards._empty_strided_cpu((0,), (1,), torch.uint8)  # type: ignore[attr-defined]


class OutOfRange(MemaccessError, IndexError, RuntimeError):
    """A bad index in the simulator. Eager PyTorch raises either IndexError or RuntimeError for one."""


class Sized(NamedTuple):
    """A call's sizes. `is_empty` says that a symbolic one is 0, which our kernels do not take."""

    variables: Sequence[int]
    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    arena_bytes: int
    is_empty: bool


class Call:
    """Runs a segment. It keeps nothing from one call to the next.

    Attributes:
        checked: The positions of the inputs whose strides nothing has guarded.
        eager: Gives the outputs and then the updated inputs through PyTorch, from the same arguments.
    """

    def __init__(
        self,
        interface: Interface,
        launcher: Launcher,
        device: torch.device,
        checked: list[int],
        eager: Callable[..., Tensors],
    ) -> None:
        self.measure = interface.measure
        self.floats = interface.floats
        self.updated = interface.updated
        self.dtypes = [node.meta["val"].dtype for node in interface.outputs]
        self.checked = [(i, interface.inputs[i].meta["val"].dtype) for i in checked]
        self.launcher = launcher
        self.eager = eager
        self.index = device.index
        self.device = tvm.cuda(device.index) if device.type == "cuda" else None
        self.allocate = getattr(guards, f"_empty_strided_{device.type}")
        self.constant_sizes = None if interface.symbols else self._sized(())

    def segment(self, numbers: Sequence[Any], tensors: Tensors) -> Tensors:
        sized = self.constant_sizes or self._sized(numbers)
        addresses = list(map(_address, tensors))
        is_aligned = not functools.reduce(operator.or_, addresses, 0) % MAX_ACCESS_BYTES
        if sized.is_empty or not is_aligned or (self.checked and self._misfits(sized, tensors)):
            return self._slow_path(sized, numbers, tensors)
        if self.device is None:
            return self._simulated(sized, addresses)
        before = torch._C._cuda_exchangeDevice(self.index)
        try:
            return self.on_the_gpu(sized, tensors, addresses)
        finally:
            torch._C._cuda_maybeExchangeDevice(before)

    def on_the_gpu(self, sized: Sized, tensors: Tensors, addresses: list[int]) -> Tensors:
        outputs, arena = self.new_memory(sized)
        self.launch(sized, [*addresses, *map(_address, outputs), _address(arena)])
        return outputs

    def new_memory(self, sized: Sized) -> tuple[list[torch.Tensor], torch.Tensor]:
        wanted = zip(sized.outputs, self.dtypes, strict=True)
        outputs = [self.allocate(*layout, dtype) for layout, dtype in wanted]
        arena = self.allocate((sized.arena_bytes,), (1,), torch.uint8) if sized.arena_bytes else _NO_ARENA
        return outputs, arena

    def launch(self, sized: Sized, addresses: Sequence[int]) -> None:
        with tvm_ffi.use_raw_stream(self.device, torch._C._cuda_getCurrentRawStream(self.index)):
            self.launcher([*sized.variables, *addresses, self.index])

    def _simulated(self, sized: Sized, addresses: list[int]) -> list[torch.Tensor]:
        outputs, arena = self.new_memory(sized)
        try:
            self.launcher([*sized.variables, *addresses, *map(_address, outputs), _address(arena), 0])
        except SimulationError as error:
            raise (OutOfRange(str(error)) if error.kind == "index" else error) from None
        return outputs

    def _sized(self, numbers: Sequence[Any]) -> Sized:
        values, inputs, outputs, extents = self.measure(*numbers)
        variables = [_bits(value) if i in self.floats else int(value) for i, value in enumerate(values)]
        return Sized(variables, inputs, outputs, self.launcher.arena_bytes(variables), 0 in extents)

    def _misfits(self, sized: Sized, tensors: Tensors) -> list[int]:
        return [i for i, dtype in self.checked if not _fits(tensors[i], dtype, sized.inputs[i])]

    def _slow_path(self, sized: Sized, numbers: Sequence[Any], tensors: Tensors) -> Tensors:
        """Runs on copies of the inputs that the kernels cannot take, or else leaves the work to PyTorch."""
        misfits = self._misfits(sized, tensors)
        expected = ((tensors[i], dtype, sized.inputs[i][0]) for i, dtype in self.checked)
        if sized.is_empty or any(x.dtype != dtype or x.shape != shape for x, dtype, shape in expected):
            results = self.eager(numbers, tensors)
            outputs, new = results[: len(self.dtypes)], results[len(self.dtypes) :]
            outputs = [laid_out(x, layout) for x, layout in zip(outputs, sized.outputs, strict=True)]
            new = [x.clone() for x in new]
        else:
            copies = [
                laid_out(x, layout) if i in misfits or _address(x) % MAX_ACCESS_BYTES else x
                for i, (x, layout) in enumerate(zip(tensors, sized.inputs, strict=True))
            ]
            outputs = list(self.segment(numbers, copies))
            new = [copies[i] for i in self.updated]
        for i, content in zip(self.updated, new, strict=True):
            tensors[i].copy_(content)
        return outputs


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _fits(tensor: torch.Tensor, dtype: torch.dtype, layout: Layout) -> bool:
    shape, strides = layout
    if tensor.dtype != dtype or tensor.shape != shape:
        return False
    axes = zip(shape, tensor.stride(), strides, strict=True)
    return tensor.stride() == strides or all(n == 1 or a == b for n, a, b in axes)
