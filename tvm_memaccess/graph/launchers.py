"""Turns each Relax function into a *launcher*: a host function that calls its kernels on the caller's memory.

Unlike Relax's virtual machine, a launcher allocates nothing and keeps no state, so threads may share one.
Its only argument is the address of a table of int64. That holds the function's symbolic sizes, the addresses
of its tensor arguments and of its new results, the arena's address, and the device's number.
A second function takes a table of the sizes alone, and returns the bytes that the arena needs.
"""

import tvm
from tvm import ir, relax, te, tirx, topi

from ..ir.build import sequence, substitute
from ..kernels.bundles import BUNDLE
from .memory_plan import Call, Memory, MemoryPlan, Tensor

_CUDA = 2  # DLPack's code for the device


def arena_function(name: str) -> str:
    return f"{name}_arena_bytes"


def launchers_of(mod: tvm.IRModule) -> tuple[tvm.IRModule, tvm.IRModule]:
    """The launchers of a module whose calls are explicit, and the unscheduled copies that they also call."""
    launchers = {}
    copiers: dict[str, tirx.PrimFunc] = {}
    for var, func in mod.functions_items():
        if isinstance(func, relax.Function):
            plan = MemoryPlan(func, mod)
            launchers[var.name_hint] = _launcher(plan)
            launchers[arena_function(var.name_hint)] = _arena_size(plan)
            copiers |= {call.callee: _copying(call) for call in plan.calls if call.callee not in mod}
    named = {name: func.with_attr("global_symbol", name) for name, func in launchers.items()}
    return tvm.IRModule(named), tvm.IRModule(copiers, attrs=mod.attrs)


def _copying(call: Call) -> tirx.PrimFunc:
    """The function for a call that passes some sources, and then a target for each."""
    tensors = call.args[: len(call.args) // 2]
    shapes = [tensor.shape if tensors[1:] else [ir.Var("length", "int64")] for tensor in tensors]
    sources = [
        te.placeholder(shape, x.dtype, f"source{i}")
        for i, (shape, x) in enumerate(zip(shapes, tensors, strict=True))
    ]
    copies = [topi.identity(source) for source in sources]
    func = te.create_prim_func([*sources, *copies]).with_attr("global_symbol", call.callee)
    return func.with_attr(BUNDLE, True) if tensors[1:] else func


class _Table:
    """A host function under construction, which reads its table one entry after another."""

    def __init__(self, plan: MemoryPlan) -> None:
        self.address = ir.Var("address", "int64")
        self._entries = tirx.decl_buffer(
            (len(plan.sizes) + len(plan.given) + 2,), "int64", "table", data_alignment=8
        )
        self.stmts = [
            tirx.DeclBuffer(self._entries, data=tirx.reinterpret(self._entries.data.ty, self.address))
        ]
        self.sizes = {size: self.next(size.name) for size in plan.sizes}

    def next(self, name: str) -> ir.Var:
        self.stmts.append(tirx.Bind(var := ir.Var(name, "int64"), self._entries[len(self.stmts) - 1]))
        return var

    def function(self, body: tirx.Stmt, returns: ir.Type | None = None) -> tirx.PrimFunc:
        body = sequence([*self.stmts, substitute(body, self.sizes)])
        return tirx.PrimFunc([self.address], body, returns)


def _arena_size(plan: MemoryPlan) -> tirx.PrimFunc:
    return _Table(plan).function(tirx.Return(plan.arena_bytes), ir.PrimType("int64"))


def _launcher(plan: MemoryPlan) -> tirx.PrimFunc:
    table = _Table(plan)
    addresses: dict[Memory, ir.Expr] = {memory: table.next("given") for memory in plan.given}
    arena = table.next("arena")
    device = table.next("device")

    def argument(arg: Tensor | ir.Expr) -> ir.Expr:
        if not isinstance(arg, Tensor):
            return arg
        home = arg.memory.home
        start = addresses[home.host] if home.host else arena
        data = tirx.reinterpret("handle", addresses[home] if home.is_callers else start + home.offset)
        shape = tirx.tvm_stack_make_shape(*arg.shape)
        return tirx.tvm_stack_make_array(data, shape, 0, len(arg.shape), arg.dtype, 0)

    def statement(call: Call) -> tirx.Stmt:
        return tirx.Evaluate(tirx.call_packed(call.callee, *map(argument, call.args)))

    body = sequence(map(statement, plan.calls))
    body = tirx.AttrStmt(0, "device_type", tirx.const(_CUDA), body)
    return table.function(tirx.AttrStmt(0, "device_id", device.astype("int32"), body))
