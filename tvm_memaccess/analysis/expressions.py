"""Reads the expressions of one statement: their values as terms, and the accesses that they make."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..core.arch import WARP_SIZE
from ..core.policy import decode
from ..ir import foreign_calls, ops, tvm_ptx
from ..ir.foreign_calls import Effect
from ..ir.nodes import ACCESS_PTR, COMPARISONS, name_of
from ..ir.ops.definition import Touch
from .kernel import (
    ANY_GLOBAL,
    FENCE,
    SET_APART,
    Access,
    Kind,
    Launch,
    Node,
    Pattern,
    Scope,
    Step,
    Storage,
    counters,
)
from .terms import Symbol, Term, apply, conjuncts, negate, recombined, term
from .values import RULES, checked, function_of, is_integer, unknown

_UNARY = frozenset((tirx.Not, tirx.BitwiseNot))
_COMPARISONS = frozenset(COMPARISONS)
_IMPURE = frozenset((ir.TensorLoad, ir.Call, tirx.Select, tirx.Let, tirx.Shuffle))


@dataclass(frozen=True)
class Pointer:
    storage: Storage
    offset: Term  # in bytes


@dataclass
class Facts:
    """What a later statement can reveal about a buffer. The kernel is read again if that changes anything."""

    varying: set[ir.Var | None] = field(default_factory=set)  # may hold different values in each thread
    escaped: set[ir.Var | None] = field(default_factory=set)  # calls have a pointer to it


@functools.cache
def _position_in(length: int) -> Symbol:
    return Symbol("element", 0, length - 1, exhaustive=True)


def _anywhere() -> Term:
    return term(Symbol("anywhere"))


class Expressions:
    """Reads expressions, tracking variables, registers and guards. `reader.Reader` adds statements."""

    step: Step
    launch: Launch
    copies_by_hand: bool

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.trusted = Facts()  # What this reading took not to be so.
        self.variables: dict[ir.Var, Term] = {}
        self.pointers: dict[ir.Var, Pointer] = {}
        self.scalars: dict[Storage, dict[tuple[int, str], Term]] = {}  # Known contents of registers.
        self.guards: tuple[Term, ...] = ()
        self.obstacles: dict[str, str] = {}
        self.by_hand: list[Node] = []
        self.unknown_steps: list[Step] = []
        self._known: dict[int, tuple[Any, Term]] = {}
        self._impurities = 0  # How many expressions so far do more than arithmetic.

    @contextmanager
    def assuming(self, condition: Term) -> Iterator[None]:
        outer = self.guards
        self.guards += conjuncts(condition)
        yield
        self.guards = outer

    def obstruct(self, code: str, cause: str) -> None:
        """Notes that the step orders or uses shared memory in a way that the analysis cannot follow."""
        if not self.step.is_apart:
            self.obstacles.setdefault(code, cause)
            self.by_hand.append(self.step)

    def value(self, expr: Any) -> Term:
        """The expression as a term. Index arithmetic is cached, since unrolled code repeats it."""
        kind = type(expr)
        if kind not in RULES:
            return self._value(expr, kind)
        dtype = expr.ty.dtype
        if not is_integer(dtype):
            return self._arithmetic(expr, kind, dtype)
        key = tvm_ffi.structural_hash(expr)
        if (known := self._known.get(key)) and tvm_ffi.structural_equal(known[0], expr):
            return known[1]
        before = self._impurities
        value = self._arithmetic(expr, kind, dtype)
        if self._impurities == before and all(symbol.expr is not None for symbol in value.symbols):
            self._known[key] = expr, value
        return value

    def define(self, var: ir.Var, value: Term) -> None:
        if var in self.variables:  # Some passes use one variable in several places.
            self._known.clear()
        self.variables[var] = value

    def _arithmetic(self, expr: Any, kind: type, dtype: tvm.DataType) -> Term:
        first = expr.a
        args = [self.value(first)] if kind in _UNARY else [self.value(first), self.value(expr.b)]
        exact = is_integer(first.ty.dtype if kind in _COMPARISONS else dtype)
        return checked(RULES[kind](*args), dtype, args) if exact else function_of(dtype, args)

    def _value(self, expr: Any, kind: type) -> Term:
        if kind is tirx.IntImm:
            number = expr.value
            return Term(number) if 0 <= number < 1 << 31 else checked(Term(number), expr.ty.dtype, [])
        self._impurities += kind in _IMPURE
        if kind in (tirx.FloatImm, ir.StringImm):
            return function_of("float", [])
        if kind is ir.Var and (known := self.variables.get(expr)) is not None:
            return known
        if not isinstance(ty := expr.ty, ir.PrimType):
            return self._escape(expr)
        dtype = ty.dtype
        if kind is ir.Var:  # It comes from the host.
            return self.variables.setdefault(expr, unknown(expr.name, dtype, True, set(), expr))
        if kind is ir.TensorLoad:
            return self._load(expr, dtype)
        if kind is ir.Call:
            return self._call(expr)
        return self._other(expr, dtype)

    def _other(self, expr: Any, dtype: tvm.DataType) -> Term:
        match expr:
            case tirx.Broadcast():
                return self.value(expr.value)
            case tirx.Ramp():
                position = term(_position_in(dtype.lanes))
                return self.value(expr.base) + apply("mul", position, self.value(expr.stride))
            case tirx.Cast():
                inner = self.value(expr.value)
                exact = is_integer(dtype) and is_integer(expr.value.ty.dtype)
                return checked(inner, dtype, [inner]) if exact else function_of(dtype, [inner])
            case tirx.Select():
                args = [self.value(part) for part in (expr.condition, expr.true_value, expr.false_value)]
                return self._select(dtype, args)
            case tirx.Let():
                self.bind(expr.var, expr.value)
                return self.value(expr.body)
            case tirx.Shuffle():
                return function_of(dtype, [self.value(part) for part in expr.vectors], uniform=False)
        self.obstacles.setdefault("unmodelled", f"it has a {type(expr).__name__} expression")
        return self._private(dtype)

    def _select(self, dtype: tvm.DataType, args: list[Term]) -> Term:
        self.step.choices.append(args[0])
        return checked(apply("select", *args), dtype, args) if is_integer(dtype) else function_of(dtype, args)

    def _private(self, dtype: tvm.DataType) -> Term:
        return unknown("value", dtype, False, set(counters(self.step.loops)))

    def bind(self, var: ir.Var, expr: Any) -> None:
        if isinstance(var.ty, ir.PrimType):
            self.define(var, self.value(expr))
        else:
            self.pointers[var] = self.pointer(expr)

    def pointer(self, expr: Any) -> Pointer:
        if isinstance(expr, ir.Var):
            if expr not in self.pointers:  # An argument, or memory that the host allocates.
                scope = expr.scope() if tirx.is_buffer_var(expr) else "global"
                self.pointers[expr] = Pointer(Storage(expr.name, scope, expr), Term())
            return self.pointers[expr]
        name = name_of(expr)
        if name == "tirx.address_of" and isinstance(expr.args[0], ir.TensorLoad):
            return self._element(expr.args[0].source, expr.args[0].indices)[0]
        if name == ACCESS_PTR:
            base = self.pointer(expr.args[1])
            bits = _bits(expr.args[0].ty.dtype)
            return Pointer(base.storage, base.offset + _bytes(self.value(expr.args[2]), bits))
        if name == "tirx.buffer_data" or (name == "tirx.reinterpret" and not ir.is_prim_expr(expr.args[0])):
            return self.pointer(expr.args[0])
        if name in foreign_calls.POINTER_OPS and not ir.is_prim_expr(expr.args[0]):
            base = self.pointer(expr.args[0])
            return Pointer(base.storage, base.offset + self.value(expr.args[1]))
        if isinstance(expr, ir.Call):
            self._call(expr)
        return Pointer(ANY_GLOBAL, _anywhere())

    def _element(self, buffer: ir.Var, indices: Any) -> tuple[Pointer, int, int]:
        """The element's address, its size in bytes, and the length of its index vector."""
        base = self.pointer(buffer)
        bits = _bits(buffer.ty.dtype.dtype)
        indices = indices[:]  # A list is quicker to go through than TVM's array.
        values = [self.value(index) for index in indices]
        length = indices[-1].ty.dtype.lanes
        offset = _bytes(recombined(values[0]), bits) if len(values) == 1 else _anywhere()
        return Pointer(base.storage, base.offset + offset), 4 if bits % 8 else bits // 8, length

    def access(self, kind: Kind, at: Pointer, width: int, length: int = 1, **details: Any) -> None:
        elements = pattern = Pattern(at.offset, width, self.guards)
        i = _position_in(length) if length > 1 else None
        if i and i not in (first := at.offset - term(i) * width).symbols:
            pattern = Pattern(first, width * length, self.guards)
        storage = SET_APART if at.storage.shared and self.step.is_apart else at.storage
        access = Access(storage, kind, pattern, elements, self.step, element=i, **details)
        self.step.accesses.append(access)
        if kind is not Kind.READ and at.storage.is_global and at.storage is not FENCE:
            self.facts.varying.add(at.storage.root)

    def _ordered(self, marker: ir.Call, access: Access) -> None:
        """Records that an ordered access may pass data between threads, as an atomic may."""
        policy = decode(marker.args[1].value)
        if policy.order or policy.nc == "unsafe":
            self.facts.varying.add(access.storage.root)
            if access.storage.shared:
                self.obstruct("hand-synchronised", f"{access.name} has ordered accesses")
            else:
                self.access(Kind.ATOMIC, Pointer(FENCE, Term()), 1)

    def _marked(self, marker: ir.Call) -> Term:
        first = len(self.step.accesses)
        value = self.value(marker.args[0])
        accesses = self.step.accesses
        if len(accesses) > first:  # The marked load is the last, after any in its index.
            accesses[-1] = replace(accesses[-1], marked=True, hint=ops.speed_hint(marker))
            self._ordered(marker, accesses[-1])
        return value

    def _load(self, load: ir.TensorLoad, dtype: tvm.DataType) -> Term:
        at, width, length = self._element(load.source, load.indices)
        result = self._contents(at, dtype)
        self.access(Kind.READ, at, width, length, node=load, result=result)
        return result

    def _contents(self, at: Pointer, dtype: tvm.DataType) -> Term:
        root = at.storage.root
        known = self.scalars.get(at.storage, {}).get((at.offset.const, dtype))
        if known is not None and not at.offset.parts and root not in self.facts.escaped:
            self.trusted.escaped.add(root)
            return known
        uniform = at.offset.uniform and root is not None and root not in self.facts.varying
        uniform = uniform and not (at.storage.shared and self.step.is_apart)
        if uniform:
            self.trusted.varying.add(root)
        return unknown(at.storage.name, dtype, uniform, set(counters(self.step.loops)))

    def store(self, store: tirx.BufferStore) -> None:
        stored = store.value
        value = self.value(stored)
        dtype = stored.ty.dtype
        name = name_of(stored)
        at, width, length = self._element(store.buffer, store.indices)
        marked = name in (ops.STORE, ops.ASYNC_COPY)
        issued = self.copies_by_hand and name == ops.ASYNC_COPY
        self.access(Kind.WRITE, at, width, length, node=store, marked=marked, phase="issue" if issued else "")
        if name == ops.STORE:
            self.step.accesses[-1] = replace(self.step.accesses[-1], hint=ops.speed_hint(store.value))
            self._ordered(stored, self.step.accesses[-1])
        if at.storage.shared or at.storage.is_global:
            return
        together = at.storage.scope == "local" and self.step.control == Scope.BLOCK
        if not (together and value.uniform and at.offset.uniform):
            self.facts.varying.add(at.storage.root)
        known = self.scalars.pop(at.storage, {})
        if at.storage.scope == "local" and is_integer(dtype) and dtype.lanes == 1 and not at.offset.parts:
            known = {key: content for key, content in known.items() if key[1] == dtype}
            self.scalars[at.storage] = known | {(at.offset.const, dtype): checked(value, dtype, [value])}

    def _call(self, call: ir.Call) -> Term:
        name = name_of(call)
        args = list(call.args)
        dtype = call.ty.dtype if isinstance(call.ty, ir.PrimType) else "handle"
        if name == "prim.if_then_else":
            condition = self.value(args[0])
            with self.assuming(condition):
                then = self.value(args[1])
            with self.assuming(negate(condition)):
                return self._select(dtype, [condition, then, self.value(args[2])])
        if name in ("prim.likely", ops.STORE, ops.STAGED):
            return self.value(args[0])
        if name == ops.LOAD:
            return self._marked(call)
        if name == "tirx.cuda.mov_sreg" and args[1].value == "laneid":
            return apply("mod", self.launch.thread, Term(WARP_SIZE))
        if name == ops.ASYNC_COPY:
            with self.assuming(self.value(args[1])):
                return self.value(args[0])
        if (op := ops.definition_of(call)) and op.touches:
            self._touch(args, op.touches(ops.operands_of(call.op.name, args)))
            if name == ops.BY_HAND:  # Other threads may act in the stretch, so nothing moves across it.
                self.access(Kind.ATOMIC, Pointer(FENCE, Term()), 1)
            return self._private(dtype)
        if name == "tirx.tvm_thread_invariant":
            self.value(args[0])
            return unknown("invariant", dtype, True, set(counters(self.step.loops)))
        effect = foreign_calls.effect_of(call)
        pointers = {i: self.pointer(arg) for i, arg in enumerate(args) if _is_pointer(arg)}
        values = {i: self.value(arg) for i, arg in enumerate(args) if i not in pointers}
        if effect is Effect.PURE and not pointers:
            return function_of(dtype, list(values.values()))
        self._apply_effect(call, effect, pointers, values)
        for result in tvm_ptx.written_by(call):
            at, width, length = self._element(result.source, result.indices)
            self.access(Kind.WRITE, at, width, length, marked=True)
            self._lose_track(at.storage)
        return self._private(dtype)

    def _touch(self, args: list[Any], touches: list[Touch]) -> None:
        """Records the accesses that one of our own operations declares, and those in its other operands."""
        for arg in (arg for arg in args if not any(arg.same_as(touch.at) for touch in touches)):
            self.pointer(arg) if _is_pointer(arg) else self.value(arg)
        for kind, at, size, collective in touches:
            if isinstance(at, ir.TensorLoad):
                self.value(at)
                self.step.accesses[-1] = replace(self.step.accesses[-1], marked=True, collective=collective)
                continue
            self.access(Kind(kind), pointer := self.pointer(at), size, address=at, collective=collective)
            if not (pointer.storage.shared or pointer.storage.is_global):
                self._lose_track(pointer.storage)

    def _apply_effect(
        self, call: ir.Call, effect: Effect, pointers: dict[int, Pointer], values: dict[int, Term]
    ) -> None:
        label = foreign_calls.label_of(call)
        memory = [p for p in pointers.values() if p.storage.shared or p.storage.is_global]
        if label == foreign_calls.ALLREDUCE:
            count = int(call.args[0])
            results = (arg.value if isinstance(arg, tirx.Cast) else arg for arg in call.args[2 + count :])
            pointers = {i: self.pointer(r.source) for i, r in enumerate(results) if type(r) is ir.TensorLoad}
        elif effect in (Effect.UNKNOWN, Effect.SYNCHRONISES):  # C++ may take an element by reference.
            for load in (a for a in call.args if type(a) is ir.TensorLoad and a.source.scope() == "local"):
                self._lose_track(self.pointer(load.source).storage)
        for pointer in pointers.values():
            if pointer not in memory:
                self._lose_track(pointer.storage)
                self.access(Kind.WRITE, Pointer(pointer.storage, _anywhere()), 1)
        if effect is Effect.ATOMIC and len(memory) == 1:
            unused = isinstance(self.step.stmt, tirx.Evaluate) and self.step.stmt.value.same_as(call)
            swaps = any(word in label.lower() for word in ("cas", "exch"))
            types = (arg.ty.element_type if _is_pointer(arg) else arg.ty for arg in call.args[-2:])
            width = max(kind.dtype.itemsize for kind in types)
            self.access(Kind.ATOMIC, memory[0], width, commutes=label if unused and not swaps else "")
        elif effect is Effect.FENCE:
            self.access(Kind.ATOMIC, Pointer(FENCE, Term()), 1)
        elif effect is Effect.TILE and len(memory) == 1:
            self._tile(call, memory[0], pointers, values)
        elif effect is Effect.JUMPS:
            self.obstacles.setdefault("early-exit", f"threads may leave early, through {label}")
        elif effect is not Effect.REGISTERS or memory:
            if effect is Effect.SYNCHRONISES:
                self.obstruct("hand-synchronised", f"it synchronises by hand, with {label}")
            self.unknown_steps.append(self.step)
            self.access(Kind.WRITE, Pointer(ANY_GLOBAL, _anywhere()), 1)
            for pointer in memory:
                self._lose_track(pointer.storage)
                if pointer.storage.shared:
                    words = f"{label} is given a pointer into {pointer.storage.name}"
                    self.obstruct("unknown-call", words)

    def _tile(
        self, call: ir.Call, at: Pointer, pointers: dict[int, Pointer], values: dict[int, Term]
    ) -> None:
        label = foreign_calls.label_of(call)
        kind = Kind.WRITE if "store" in label else Kind.READ
        if label.endswith("_matrix_sync"):
            fragment = pointers[0].storage
            m, n, k = map(int, call.args[1:4])
            stride = values[6]
            rows, columns = {"wmma.matrix_a": (m, k), "wmma.matrix_b": (k, n)}.get(fragment.scope, (m, n))
            if call.args[7].value == "col_major":
                rows, columns = columns, rows
            bits = _bits(fragment.root.ty.dtype.dtype) if fragment.root is not None else 0
        elif kind is Kind.WRITE:
            rows = int(call.args[0])
            columns = int(call.args[1])
            stride = values[5]
            bits = _bits(call.args[2].ty.element_type.dtype)
        else:
            bits = 0
        if bits < 8:
            self.access(kind, Pointer(at.storage, _anywhere()), 1, collective=True)
        else:
            row = apply("mul", term(_position_in(rows)), stride * (bits // 8))
            self.access(kind, Pointer(at.storage, at.offset + row), columns * bits // 8, collective=True)

    def _lose_track(self, storage: Storage) -> None:
        self.facts.escaped.add(storage.root)
        self.facts.varying.update([] if storage.shared else [storage.root])

    def _escape(self, expr: Any) -> Term:
        """Reads a pointer that is used as a number, after which its buffer's accesses are unknown."""
        storage = self.pointer(expr).storage
        self._lose_track(storage)
        if storage.shared:
            self.obstruct("unmodelled", f"a pointer into {storage.name} is used as a value")
        return self._private("handle")


def _is_pointer(expr: Any) -> bool:
    return not isinstance(expr, ir.StringImm) and not isinstance(expr.ty, ir.PrimType)


def _bits(dtype: tvm.DataType) -> int:
    return int(dtype.bits * dtype.lanes)


def _bytes(index: Term, bits: int) -> Term:
    """The byte offset of an index. Elements of less than a byte are updated a 32-bit word at a time."""
    return apply("div", index * bits, Term(32)) * 4 if bits % 8 else index * (bits // 8)
