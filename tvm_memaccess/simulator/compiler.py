"""Turns TensorIR expressions into Python functions of the threads that evaluate them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
import tvm
from tvm import ir, tirx

from ..ir.nodes import name_of, nodes_in
from . import access
from .access import Mode
from .faults import Site, unsupported
from .happens_before import Reach
from .memory import Pointer
from .threads import Threads
from .values import ARITHMETIC, Value, cast, computed, constant, flushing, numpy_type, selected, side_by_side

Code = Callable[[Threads], Any]
OPERATIONS: dict[str, Callable[[Compiler, ir.Call], Code]] = {}
_EXTERNAL = ("tirx.call_extern", "tirx.call_pure_extern", "tirx.cuda.func_call")
_SHARED_ALIGNMENT = 1024


class Gate(IntEnum):
    """The threads that must reach a statement together."""

    NONE = 0
    WARP = 1
    WARPGROUP = 2
    BLOCK = 3
    CLUSTER = 4


def operation(*names: str) -> Callable[[Any], Any]:
    """Registers the model of these operations or external functions, which compiles a call to `Code`."""

    def register(function: Any) -> Any:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def label_of(call: ir.Call) -> str:
    name = name_of(call) or f"a call of {getattr(call.op, 'name_hint', 'a function')}"
    return str(call.args[0].value) if name in _EXTERNAL else name


def arguments(call: ir.Call) -> list[Any]:
    return list(call.args[1:] if name_of(call) in _EXTERNAL else call.args)


def either(threads: Threads, condition: Any, then: Code, orelse: Code) -> Any:
    """Evaluates each arm in just the threads that take it."""
    taken = condition[:, 0].astype(bool, copy=False)
    if taken.all() or not taken.any():
        return (then if taken[0] else orelse)(threads)
    first = then(threads.where(taken)).put(taken, None, threads.count)
    return orelse(threads.where(~taken)).put(~taken, first, threads.count)


class Compiler:
    """Compiles the expressions of one function.

    Attributes:
        flushes: Arithmetic takes subnormal float32 numbers for zero, as it does in stock TVM's build.
        site: The statement that is being compiled.
        gate: The threads that the statement needs together.
        written: The parameters and allocations that the function has any way to change.
        read_only: The parameters whose plain loads CUDA may make through .nc.
        polled: The volatile allocations whose accesses are coherent.
        wgmma_registers: The allocations that a wgmma reads or accumulates in.
        has_descriptors: A wgmma takes addresses of shared memory in 18 bits.
    """

    site: Site

    def __init__(self, name: str, flushes: bool = False) -> None:
        self.name = name
        self.gate = Gate.NONE
        self.flushes = flushes
        self.sites: list[Site] = []
        self.slots: dict[ir.Var, int] = {}
        self.roots: dict[ir.Var, set[ir.Var]] = {}
        self.written: set[ir.Var] = set()
        self.read_only: set[ir.Var] = set()
        self.polled: set[ir.Var] = set()
        self.wgmma_registers: set[ir.Var] = set()
        self.has_mbarriers = False
        self.has_descriptors = False
        self.fragment_shapes: dict[int, tuple[int, int]] = {}

    def begin(self, stmt: tirx.Stmt) -> None:
        self.site, self.gate = Site(self.name, len(self.sites), stmt), Gate.NONE
        self.sites.append(self.site)

    def site_of_load(self, address: ir.Expr) -> Site:
        """A new site for a load in the current statement, to blame if it reads undefined bytes."""
        buffers = [var for var in nodes_in(address, ir.Var) if not ir.is_prim_expr(var)]
        name = buffers[0].name if buffers else "memory"
        self.sites.append(replace(self.site, number=len(self.sites), buffer=name))
        return self.sites[-1]

    def needs(self, gate: Gate) -> None:
        self.gate = max(self.gate, gate)

    def slot(self, key: ir.Var) -> int:
        return self.slots.setdefault(key, len(self.slots))

    def roots_of(self, pointer: ir.Expr) -> set[ir.Var]:
        """The parameters and allocations that the pointer may point into."""
        if isinstance(pointer, ir.TensorLoad):
            pointer = pointer.source
        if isinstance(pointer, ir.Var):
            return set() if ir.is_prim_expr(pointer) else self.roots.get(pointer, {pointer})
        args = [arg for arg in getattr(pointer, "args", ()) if not ir.is_prim_expr(arg)]
        if name_of(pointer) == "tirx.address_of":
            args = pointer.args
        return {root for arg in args for root in self.roots_of(arg)}

    def pointer(self, expr: ir.Expr, writes: bool) -> Code:
        if writes:
            self.written |= self.roots_of(expr)
        code = self.value(expr)
        return (lambda threads: as_pointer(threads, code(threads))) if ir.is_prim_expr(expr) else code

    def source(self, address: ir.Expr, writes: bool = False) -> tuple[Code, Site]:
        """The code for a pointer that the statement loads through, and that load's site."""
        return self.pointer(address, writes), self.site_of_load(address)

    def element(self, buffer: ir.Var, indices: Sequence[ir.Expr]) -> Code:
        """Code that gives a pointer to the element, with one offset for each element of a vector index."""
        if len(indices) != 1 or buffer.scope().startswith("wmma"):
            raise unsupported(f"this access to the elements of {buffer.name}: {self.site}")
        base, index, name = self.value(buffer), self.value(indices[0]), buffer.name
        size = numpy_type(buffer.dtype).itemsize * buffer.dtype.lanes

        def run(threads: Threads) -> Pointer:
            at = base(threads)
            return at.moved(index(threads), size, None if at.memory.scope == "global" else name)

        return run

    def mode(self, buffer: ir.Var, index: ir.Expr, writes: bool) -> Mode:
        """How TVM's CUDA makes a plain access. It loads a vector whole only if it can prove that safe."""
        lanes = index.ty.dtype.lanes
        whole = isinstance(index, tirx.Ramp) and getattr(index.stride, "value", None) == 1
        if whole and not writes:
            known = tvm.sym.Analyzer().modular_set(index.base)
            whole = known.coeff % lanes == known.base % lanes == 0
        size = buffer.dtype.itemsize * (lanes if whole else 1)
        reach = Reach.DEVICE if self.roots_of(buffer) & self.polled else Reach.WEAK
        return Mode(min(size & -size, 16), reach)

    def assignment(self, buffer: ir.Var, indices: Sequence[ir.Expr]) -> Callable[[Threads, Value], None]:
        self.written |= self.roots_of(buffer)
        at, mode, site = self.element(buffer, indices), self.mode(buffer, indices[0], True), self.site
        return lambda threads, value: access.store(threads, at(threads), value, site, mode)

    def apply(self, function: Callable[..., Any], *exprs: ir.Expr) -> Code:
        """Code that applies a NumPy function to the expressions' values."""
        args = [self.value(expr) for expr in exprs]
        if len(args) != 2:
            return lambda threads: computed(function, *[arg(threads) for arg in args])
        left, right = args

        def binary(threads: Threads) -> Value:  # Most of the time goes here.
            a, b = left(threads), right(threads)
            defined = a.taint is None and b.taint is None
            return Value(function(a.data, b.data)) if defined else computed(function, a, b)

        return binary

    def compute(self, function: Callable[..., Any], *exprs: ir.Expr) -> Code:
        """Like `apply`, but flushes subnormal numbers if the kernel's arithmetic does."""
        return self.apply(flushing(function) if self.flushes else function, *exprs)

    def value(self, expr: ir.Expr) -> Code:
        kind = type(expr)
        if kind is ir.Var:
            slot = self.slot(expr)
            return lambda threads: threads.get(slot)
        if kind is ir.Call:
            if label_of(expr) not in OPERATIONS:
                raise unsupported(f"{label_of(expr)}, which {self.name} uses")
            return OPERATIONS[label_of(expr)](self, expr)
        if kind is ir.TensorLoad:
            return self._load(expr)
        if kind in (tirx.IntImm, tirx.FloatImm):
            value = constant(expr.value, numpy_type(expr.ty.dtype))
            return lambda _: value
        if kind in ARITHMETIC:
            return self.compute(ARITHMETIC[kind], *([expr.a, expr.b] if hasattr(expr, "b") else [expr.a]))
        return self._other(expr)

    def _other(self, expr: ir.Expr) -> Code:
        match expr:
            case tirx.Cast():
                return self.apply(functools.partial(cast, dtype=numpy_type(expr.ty.dtype)), expr.value)
            case tirx.Ramp():
                steps = np.arange(expr.ty.dtype.lanes, dtype=numpy_type(expr.ty.dtype))
                return self.apply(lambda base, stride: base + stride * steps, expr.base, expr.stride)
            case tirx.Broadcast():
                lanes = expr.ty.dtype.lanes
                return self.apply(lambda data: np.repeat(data, lanes, 1), expr.value)
            case tirx.Select():
                return self._select(expr.condition, expr.true_value, expr.false_value)
            case tirx.And() | tirx.Or():
                arms = (expr.b, expr.a) if type(expr) is tirx.And else (expr.a, expr.b)
                return self._select(expr.a, *arms, decided=True)
            case tirx.Shuffle():
                parts, order = [self.value(part) for part in expr.vectors], [int(i) for i in expr.indices]
                return lambda threads: side_by_side([p(threads) for p in parts]).map(lambda a: a[:, order])
            case tirx.Let():
                bind, body = self.binding(expr.var, expr.value), self.value(expr.body)
                return lambda threads: bind(threads) or body(threads)
        raise unsupported(f"{type(expr).__name__} expressions, which {self.name} has")

    def binding(self, var: ir.Var, expr: ir.Expr) -> Code:
        if not ir.is_prim_expr(var):
            self.roots[var] = self.roots_of(expr)
        slot, value = self.slot(var), self.value(expr)
        return lambda threads: threads.set(slot, value(threads))

    def _select(self, condition: ir.Expr, *arms: ir.Expr, decided: bool = False) -> Code:
        """Compiles a choice, in which only the chosen arm loads. With `decided`, one arm is the condition."""
        test = self.value(condition)
        codes = [None if decided and arm.same_as(condition) else self.value(arm) for arm in arms]
        others = [arm for arm, code in zip(arms, codes, strict=True) if code]
        lazy = condition.ty.dtype.lanes == 1 and nodes_in(others, ir.TensorLoad, ir.Call)
        known = [constant(truth, bool) for truth in (True, False)]

        def run(threads: Threads) -> Value:
            chosen = test(threads)
            if not lazy:
                return selected(chosen, *(code(threads) if code else chosen for code in codes))
            then, orelse = (code or (lambda _, k=k: k) for code, k in zip(codes, known, strict=True))
            result = either(threads, chosen.data, then, orelse)
            return result if chosen.taint is None else selected(chosen, result, result)

        return run

    def _load(self, load: ir.TensorLoad) -> Code:
        buffer, site = load.source, self.site_of_load(load.source)
        at, mode = self.element(buffer, load.indices), self.mode(buffer, load.indices[0], False)
        dtype, count = numpy_type(load.ty.dtype), buffer.dtype.lanes
        roots = self.roots_of(buffer)
        # Which parameters are read-only is known only once the whole function is compiled.
        final = functools.cache(lambda: mode._replace(cached=bool(roots) and roots <= self.read_only))
        return lambda threads: access.load(threads, at(threads), dtype, site, final(), count)


def as_number(threads: Threads, at: Pointer, dtype: Any, is_packed: bool = False) -> Value:
    """A pointer as a number. Shared memory lies in the low 32 bits, or if it `is_packed` in the low 18."""
    regions = threads.wave.state.setdefault("regions", {})
    fresh = len(regions) + 1 << (24 if at.memory.scope == "shared" else 40)
    if is_packed and at.memory.scope == "shared":
        ends = [base + other.stop for other, base in regions.values() if other.memory.scope == "shared"]
        fresh = (max(ends, default=0) // _SHARED_ALIGNMENT + 1) * _SHARED_ALIGNMENT
    _, base = regions.setdefault((at.memory, at.start, at.stop), (at, fresh))
    return computed(lambda offset: (offset + base).astype(dtype), at.offset)


def as_pointer(threads: Threads, address: Value) -> Pointer:
    first = int(address.data[0, 0])
    regions = threads.wave.state.get("regions", {})
    if not regions:
        raise unsupported("a pointer that is made from a number")

    def distance(region: tuple[Pointer, int]) -> int:
        at, base = region
        return max(base + at.start - first, first - base - at.stop + 1)

    start, base = min(regions.values(), key=distance)
    return replace(start, offset=computed(lambda data: data.astype(np.int64) - base, address))
