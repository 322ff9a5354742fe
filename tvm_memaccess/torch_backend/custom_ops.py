"""Makes a PyTorch custom operator of a script or a schedule."""

import functools
import operator
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from ..build import driver
from ..core.arch import MAX_ACCESS_BYTES, cuda_target
from ..core.errors import MemaccessError
from ..core.options import Options, as_module, module_options
from ..ir.build import mapped
from ..ir.nodes import loads_in, nodes_in
from ..runtime.program import entry_name
from ..runtime.simulate import simulate
from ..simulator.values import numpy_type
from ..tile.program import Store, of_kind
from ..tile.stored import is_tile_kernel, walks_of
from .devices import SIMULATED, card_of

_ARITHMETIC = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: torch.sym_min,
    tirx.Max: torch.sym_max,
}
_REGISTERED: dict[str, Any] = {}  # PyTorch would drop an operator that is defined again.


def custom_op(source: Any, inputs: int | None, options: Options | None) -> Any:
    kernel = _Kernel(as_module(getattr(source, "mod", source), options), inputs)
    digest = zlib.crc32(f"{kernel.count} {tvm.ir.save_json(kernel.mod)}".encode())
    name = f"tvm_memaccess::{kernel.name if kernel.name.isidentifier() else 'kernel'}_{digest:08x}"
    if name not in _REGISTERED:
        updated = [f"a{i}" for i in kernel.updated]
        op = torch.library.custom_op(name, kernel.run, mutates_args=updated, schema=kernel.schema())
        op.register_fake(lambda *args: kernel.returned(kernel.new_outputs(args)))
        _REGISTERED[name] = op
    return _REGISTERED[name]


def _owners(func: tirx.PrimFunc) -> dict[ir.Var, ir.Var]:
    """The parameter behind each view."""
    owners = {param: param for param in func.params}
    for node in reversed(nodes_in(func.body, s_tir.SBlock)):
        owners |= {m.buffer: owners[m.source.source] for m in node.match_buffers if m.source.source in owners}
    for view in nodes_in(func.body, tirx.DeclBuffer):
        for source in set(nodes_in(view.data, ir.Var)).intersection(owners):
            owners[view.buffer] = owners[source]
    return owners


def _written(func: tirx.PrimFunc) -> tuple[set[ir.Var], set[ir.Var]]:
    """The buffers that it is sure to store to, and those that it hands to a call or a tile primitive."""
    owners = _owners(func)
    stored = (store.buffer for store in nodes_in(func.body, tirx.BufferStore))
    calls = [call for call in nodes_in(func.body, ir.Call) if _takes_a_pointer(call)]
    handed = nodes_in([*calls, *nodes_in(func.body, tirx.TilePrimitiveCall)], ir.Var)
    return {owners[b] for b in stored if b in owners}, {owners[b] for b in handed if b in owners}


def _takes_a_pointer(call: ir.Call) -> bool:
    return getattr(call.op, "name", "") in ("tirx.address_of", "tirx.tvm_access_ptr", "tirx.buffer_data")


def _read_before_written(func: tirx.PrimFunc) -> set[ir.Var]:
    """The parameters whose old values it may use. A reduction's block does not use those of its result."""

    def without_results(block: s_tir.SBlock) -> s_tir.SBlock | tirx.Stmt:
        if block.init is None:
            return block
        results = {region.source for region in block.writes}
        return mapped(
            block, (ir.TensorLoad, lambda x: tirx.const(0, x.ty.dtype) if x.source in results else x)
        )

    owners = _owners(func)
    loads = loads_in(mapped(func.body, (s_tir.SBlock, without_results)))
    return {owners[load.source] for load in loads if load.source in owners}


def _value(expr: ir.Expr, sizes: dict[ir.Var, Any]) -> Any:
    """An extent, as a number or as one of PyTorch's symbolic sizes."""
    match expr:
        case tirx.IntImm():
            return int(expr)
        case ir.Var() if expr in sizes:
            return sizes[expr]
        case tirx.Cast():
            return _value(expr.value, sizes)
    if type(expr) not in _ARITHMETIC:
        raise MemaccessError(
            f"The extent {expr} does not follow from the inputs. Pass more of them, with inputs=."
        )
    return _ARITHMETIC[type(expr)](_value(expr.a, sizes), _value(expr.b, sizes))


class _Kernel:
    """A function's first `count` parameters are the operator's arguments, and the others its results."""

    def __init__(self, mod: tvm.IRModule, inputs: int | None) -> None:
        self.mod = mod
        func = mod[entry_name(mod)]
        if not isinstance(func, tirx.PrimFunc):
            raise MemaccessError("ma.torch_op takes a PrimFunc or a schedule, and got a Relax function.")
        self.name = str(func.attrs.get("global_symbol", "main"))
        self.params = list(func.params)
        if is_tile_kernel(func):  # Its stores may leave elements out.
            stored = handed = {store.array for store in of_kind(walks_of(func), Store)}
        else:
            stored, handed = _written(func)
        if inputs is None:
            inputs = max((i + 1 for i, param in enumerate(self.params) if param not in stored), default=0)
        self.count = inputs
        self.updated = [i for i, param in enumerate(self.params[:inputs]) if param in stored | handed]
        self.zeroed = _read_before_written(func) | handed
        given, results = self.params[:inputs], self.params[inputs:]
        has_buffers = any(map(tirx.is_buffer_var, given)) and all(map(tirx.is_buffer_var, results))
        if not has_buffers or not 0 <= inputs <= len(self.params):
            names = ", ".join(param.name for param in self.params)
            rule = "one must be a buffer, and so must all later parameters"
            raise MemaccessError(f"{self.name}({names}) cannot take {inputs} inputs: {rule}. Set inputs=.")
        self.compiled = functools.cache(self._compiled)

    def schema(self) -> str:
        def kind(i: int, param: ir.Var) -> str:
            if tirx.is_buffer_var(param):
                return f"Tensor(a{i}!)" if i in self.updated else "Tensor"
            return "bool" if param.ty.dtype == "bool" else "SymInt" if "int" in param.ty.dtype else "float"

        arguments = ", ".join(f"{kind(i, param)} a{i}" for i, param in enumerate(self.params[: self.count]))
        results = ["Tensor"] * (len(self.params) - self.count)
        return f"({arguments}) -> {results[0] if len(results) == 1 else '(' + ', '.join(results) + ')'}"

    def returned(self, outputs: list[torch.Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def new_outputs(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """Checks the arguments, which may be fake, and allocates the results."""
        pairs = list(zip(self.params, args, strict=False))
        tensors = [(param, arg) for param, arg in pairs if tirx.is_buffer_var(param)]
        sizes = {param: arg for param, arg in pairs if not tirx.is_buffer_var(param)}
        device = tensors[0][1].device
        for buffer, tensor in tensors:
            extents = zip(buffer.shape, tensor.shape, strict=False)
            sizes = {n: size for n, size in extents if isinstance(n, ir.Var)} | sizes
        for buffer, tensor in tensors:
            _require_match(buffer, tensor, device, sizes)
        outputs = []
        for buffer in self.params[self.count :]:
            make = torch.zeros if buffer in self.zeroed else torch.empty
            outputs.append(
                make(
                    [_value(n, sizes) for n in buffer.shape],
                    dtype=getattr(torch, str(buffer.dtype)),
                    device=device,
                )
            )
        return outputs

    def run(self, *args: Any) -> Any:
        outputs = self.new_outputs(args)
        given = [_laid_out(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
        if device.type == "cuda":
            stream = torch.cuda.current_stream(device).cuda_stream
            with torch.cuda.device(device), tvm_ffi.use_raw_stream(tvm.cuda(device.index), stream):
                self.compiled(device)(*given, *outputs)
        else:
            simulate(self.mod, cuda_target(SIMULATED), *map(_in_numpy, [*given, *outputs]))
        for i in (i for i in self.updated if given[i].data_ptr() != args[i].data_ptr()):
            args[i].copy_(given[i])
        return self.returned(outputs)

    def _compiled(self, device: torch.device) -> Any:
        target, card = card_of(device)
        options = module_options(self.mod)
        return driver.compile(self.mod, target, options=replace(options, device=options.device or card))[
            self.name
        ]


def _require_match(
    buffer: ir.Var, tensor: torch.Tensor, device: torch.device, sizes: dict[ir.Var, Any]
) -> None:
    dtype = getattr(torch, str(buffer.dtype))
    if (tensor.dtype, tensor.dim(), tensor.device) != (dtype, len(buffer.shape), device):
        wanted = f"{dtype} with {len(buffer.shape)} axes on {device}"
        given = f"{tensor.dtype} with {tensor.dim()} on {tensor.device}"
        raise MemaccessError(f"{buffer.name} must be {wanted}, and is {given}.")
    for axis, (extent, size) in enumerate(zip(buffer.shape, tensor.shape, strict=True)):
        if size != (needed := _value(extent, sizes)):
            raise MemaccessError(f"Axis {axis} of {buffer.name} must have {needed} elements, and has {size}.")


def _laid_out(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is contiguous and aligned, and else a copy."""
    tensor = tensor.detach().resolve_neg()
    if not tensor.is_contiguous() or tensor.data_ptr() % MAX_ACCESS_BYTES:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.view(-1).view(tensor.shape)  # An axis of one element may have had any stride.


def _in_numpy(arg: Any) -> Any:
    if not isinstance(arg, torch.Tensor):
        return arg
    dtype = numpy_type(tvm.DataType(str(arg.dtype).removeprefix("torch.")))
    return arg.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(arg.shape)
