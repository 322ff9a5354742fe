"""Turns arithmetic on vectors into loops over their elements.

What is left of vectors are aligned runs of memory, which are copied whole or given to helpers whole.
"""

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..ir import build, functions
from ..ir.foreign_calls import POINTER_OPS
from ..ir.nodes import element_type, loads_in, name_of, nodes_in
from ..passes.codegen.contraction import sum_helper
from .calls import EXTERNAL, arguments, callee, with_arguments
from .code import Unwritable
from .storage import is_pure
from .types import SMALL_INTEGERS

_FUNCTION = re.compile(r"ma_([a-z0-9_]+?)_x\d+")
_SUM = re.compile(r"ma_(fma|fms|fnma|add|sub)_(float|double)_x\d+")


def _count(expr: Any) -> int:
    return int(expr.ty.dtype.lanes) if ir.is_prim_expr(expr) else 1


def _has_vectors(node: Any) -> bool:
    return any(_count(part) > 1 for part in nodes_in(node, ir.Expr) if not tirx.is_buffer_var(part))


def _is_run(index: ir.Expr) -> bool:
    return isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm) and index.stride.value == 1


def _is_whole(expr: ir.Expr) -> bool:
    """Whether TVM loads it with one instruction."""
    if not isinstance(expr, ir.TensorLoad) or not _is_run(expr.indices[0]):
        return False
    known = tvm.sym.Analyzer().modular_set(expr.indices[0].base)
    return bool(known.coeff % _count(expr) == 0 and known.base % _count(expr) == 0)


def in_lanes(stmt: tirx.Stmt) -> tirx.Stmt:
    return _Lanes({}).sequence(stmt)


class _Lanes:
    """Rewrites statements into `out`. `held` has the registers of each variable that is a vector."""

    def __init__(self, held: dict[ir.Var, ir.Expr]) -> None:
        self.held = held
        self.out: list[tirx.Stmt] = []

    def sequence(self, stmt: tirx.Stmt) -> tirx.Stmt:
        inner = _Lanes(self.held)
        for each in tirx.stmt_list(stmt):
            inner.statement(each)
        return build.sequence(inner.out)

    def statement(self, stmt: tirx.Stmt) -> None:
        match stmt:
            case tirx.AttrStmt():
                stmt = build.with_body(stmt, self.sequence(stmt.body))
            case tirx.For():
                stmt = build.loop_like(stmt, extent=self.scalar(stmt.extent), body=self.sequence(stmt.body))
            case tirx.While():
                test = _Lanes(self.held)
                condition, body = test.scalar(stmt.condition), self.sequence(stmt.body)
                if test.out:
                    body = build.sequence([*test.out, build.when(tirx.Not(condition), tirx.Break()), body])
                stmt = tirx.While(tirx.const(True) if test.out else condition, body)
            case tirx.IfThenElse():
                orelse = None if stmt.else_case is None else self.sequence(stmt.else_case)
                stmt = tirx.IfThenElse(self.scalar(stmt.condition), self.sequence(stmt.then_case), orelse)
            case tirx.Bind():
                return self._bind(stmt.var, stmt.value)
            case tirx.BufferStore():
                return self._store(stmt.buffer, stmt.indices[0], stmt.value)
            case tirx.Evaluate():
                stmt = tirx.Evaluate(self.scalar(stmt.value))
        return self.out.append(stmt)

    def _bind(self, var: ir.Var, value: ir.Expr) -> None:
        if _count(value) > 1:
            self.held[var] = self._in_registers(var.name, value)
        else:
            self.out.append(tirx.Bind(var, self.scalar(value)))

    def _body_of(self, let: tirx.Let) -> ir.Expr:
        """Binds its value in a statement, to a variable of its own."""
        twin = build.twin(let.var)
        self._bind(twin, let.value)
        return build.substitute(let.body, {let.var: twin})

    def _registers(self, name: str, dtype: Any) -> ir.Expr:
        registers = build.new_buffer(name, dtype.lanes, dtype.with_lanes(1))
        self.out.append(tirx.AllocBuffer(registers))
        return tirx.BufferLoad(registers, [build.ramp(0, dtype.lanes)])

    def _in_registers(self, name: str, value: ir.Expr) -> ir.Expr:
        held = self._registers(name, value.ty.dtype)
        self._store(held.source, held.indices[0], value)
        return held

    def scalar(self, expr: ir.Expr) -> ir.Expr:
        """The expression, with each vector in it a run of memory."""
        if not _has_vectors(expr) and not nodes_in(expr, tirx.Let):
            return expr

        def visit(node: ir.Expr, mutator: Any) -> ir.Expr:
            if isinstance(node, tirx.Let):
                return self.scalar(self._body_of(node))
            if isinstance(node, tirx.Shuffle):
                return self._picked(node, int(node.indices[0]))
            if name_of(node) == "prim.if_then_else" and (_has_vectors(node) or nodes_in(node, tirx.Let)):
                return self._in_registers("chosen", node)
            return self._call(node) if isinstance(node, ir.Call) else mutator.default_mutate(node)

        return build.mutated(expr, ((tirx.Let, tirx.Shuffle, ir.Call), visit))

    def _call(self, call: ir.Call) -> ir.Expr:
        if name_of(call) in POINTER_OPS and isinstance(load := call.args[0], ir.TensorLoad):
            return with_arguments(call, [build.at_index(load, self._start(load.indices[0]))])
        args = arguments(call) if callee(call) else call.args
        return with_arguments(
            call, [self._whole(arg) if _count(arg) > 1 else self.scalar(arg) for arg in args]
        )

    def _start(self, index: ir.Expr) -> ir.Expr:
        return build.ramp(self.scalar(index.base), _count(index)) if _is_run(index) else self.scalar(index)

    def _whole(self, vector: ir.Expr) -> ir.Expr:
        """The vector as a run of memory, or as a call that gives it."""
        if isinstance(vector, ir.Var):
            return self.held[vector]
        if _is_whole(vector):
            return build.at_index(vector, self._start(vector.indices[0]))
        if name_of(vector) == "tirx.reinterpret" and _count(vector.args[0]) > 1:
            return with_arguments(vector, [self._whole(vector.args[0])])
        return self._call(vector) if _is_opaque(vector) else self._in_registers("values", vector)

    def _store(self, buffer: ir.Var, index: ir.Expr, value: ir.Expr) -> None:
        if isinstance(value, tirx.Let):
            return self._store(buffer, index, self._body_of(value))
        if name_of(value) == "prim.if_then_else" and (_has_vectors(value) or nodes_in(value, tirx.Let)):
            condition, *arms = value.args
            bodies = (self.sequence(tirx.BufferStore(buffer, arm, [index])) for arm in arms)
            return self.out.append(tirx.IfThenElse(self.scalar(condition), *bodies))
        if _count(value) == 1:
            return self.out.append(tirx.BufferStore(buffer, self.scalar(value), [self.scalar(index)]))
        is_register = buffer.scope() == "local"
        is_copy = isinstance(value, ir.Var) or _is_whole(value) or _is_opaque(value)
        if _is_run(index) and (is_copy or not is_register):
            return self.out.append(tirx.BufferStore(buffer, self._whole(value), [self._start(index)]))
        own = tirx.BufferLoad(buffer, [index])
        reads = (load for load in loads_in(value) if load.source.scope() == buffer.scope() != "global")
        if not is_register or any(
            load.source.same_as(buffer) and not tvm_ffi.structural_equal(load, own) for load in reads
        ):
            value = self._in_registers("values", value)
        return self._store_each(buffer, index, value)

    def _store_each(self, buffer: ir.Var, index: ir.Expr, value: ir.Expr) -> None:
        if isinstance(value, tirx.Shuffle) or callee(value).startswith("ma_pack_"):
            is_pack = isinstance(value, ir.Call)
            parts = (
                map(self.scalar, arguments(value))
                if is_pack
                else (self._picked(value, int(i)) for i in value.indices)
            )
            for i, part in enumerate(list(parts)):
                self.out.append(tirx.BufferStore(buffer, part, [self._lane(index, tirx.const(i))]))
            return
        v = ir.Var("v", "int32")
        store = tirx.BufferStore(buffer, self._lane(value, v), [self._lane(index, v)])
        self.out.append(build.unrolled(v, _count(value), store))

    def _picked(self, shuffle: tirx.Shuffle, position: int) -> ir.Expr:
        for vector in shuffle.vectors:
            if position < _count(vector):
                return self._lane(vector, tirx.const(position))
            position -= _count(vector)
        raise Unwritable("it picks an element that a vector lacks")

    def _once(self, expr: ir.Expr) -> ir.Expr:
        """A scalar that every element uses, computed before the loop if it does more than arithmetic."""
        expr = self.scalar(expr)
        if is_pure(expr) and all(load.source.scope() == "local" for load in loads_in(expr)):
            return expr
        self.out.append(tirx.Bind(var := ir.Var("value", expr.ty), expr))
        return var

    def _lane(self, vector: ir.Expr, v: ir.Expr) -> ir.Expr:
        if _count(vector) == 1:
            return self._once(vector)
        element = element_type(vector)
        match vector:
            case ir.Var():
                return self._lane(self.held[vector], v)
            case tirx.Broadcast():
                return self._once(vector.value)
            case tirx.Ramp():
                return self._once(vector.base) + v.astype(element) * self._once(vector.stride)
            case ir.TensorLoad() if vector.source.scope() != "local" and _is_whole(vector):
                return self._lane(self._in_registers(f"{vector.source.name}_in", vector), v)
            case ir.TensorLoad():
                return tirx.BufferLoad(vector.source, [self._lane(vector.indices[0], v)])
            case tirx.Cast():
                return tirx.Cast(element, self._lane(vector.value, v))
            case tirx.Select():
                parts = vector.condition, vector.true_value, vector.false_value
                return tirx.Select(*(self._lane(part, v) for part in parts))
            case ir.Call() if (scalar := _on_scalars(vector)) is not None:
                return scalar(
                    *(self._lane(arg, v) for arg in (arguments(vector) if callee(vector) else vector.args))
                )
            case tirx.Not() | tirx.BitwiseNot():
                return _wrapped(type(vector)(self._lane(vector.a, v)))
        if hasattr(vector, "b"):
            return _wrapped(type(vector)(self._lane(vector.a, v), self._lane(vector.b, v)))
        return self._lane(self._in_registers("values", vector), v)


def _wrapped(value: ir.Expr) -> ir.Expr:
    """C computes small integers as `int`, where each step on a vector is cut to its type."""
    dtype = str(value.ty.dtype)
    may_grow = isinstance(value, tirx.Add | tirx.Sub | tirx.Mul | tirx.LShift | tirx.BitwiseNot)
    return functions.wrap(dtype)(value, dtype=dtype) if dtype in SMALL_INTEGERS and may_grow else value


def _on_scalars(call: ir.Call) -> Any:
    """For a call that treats each element alike, a function that builds the call for one."""
    name, element = callee(call), element_type(call)
    keeps_lanes = name_of(call) == "tirx.reinterpret" and _count(call.args[0]) == _count(call)
    if name_of(call) in EXTERNAL or keeps_lanes:
        return lambda *args: with_arguments(call, list(args), element)
    if name.startswith("ma_repeat_"):
        return lambda value: value.astype(element)
    if found := _SUM.fullmatch(name):
        return lambda *args: sum_helper(found[1], element, 1)(*args, dtype=element)
    if (found := _FUNCTION.fullmatch(name)) and found[1] in functions.NAMES:
        return lambda *args: functions.function(found[1])(*args, dtype=element)
    return None


def _is_opaque(value: ir.Expr) -> bool:
    """Whether it is a call that gives its vector whole."""
    if not isinstance(value, ir.Call) or name_of(value) == "prim.if_then_else":
        return False
    return _on_scalars(value) is None and not callee(value).startswith("ma_pack_")
