"""Reads a Relax function as a list of calls, and gives each of its tensors a place in the caller's memory.

The caller owns the arguments, the results, and one *arena* for everything else. A result that
[replaces an argument](updates.py) is computed in that argument's memory wherever no later call needs the
old content, and is otherwise copied there at the end.
"""

from __future__ import annotations

import bisect
import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from ..ir.nodes import constant, in_place_pairs, name_of, nodes_in
from .updates import updates_of

_ALIGNMENT = 256  # bytes, as CUDA's own allocations have
_SMALL_BYTES, _MOST_COPIES = 16 << 10, 64  # of each tensor whose copy shares a launch, and in one launch
_MOST_HOSTS = 8  # results that lend their memory


@dataclass(eq=False)
class Memory:
    """The bytes of one tensor and its views.

    Attributes:
        first: The number of the first call that uses it.
        last: The number of the last call that uses it.
        moved_to: The memory that it has been merged with, if any.
        offset: Its place in the arena, or in `host`. None for the caller's.
        host: A result whose memory it borrows, before that result is first written.
    """

    size: ir.Expr
    is_callers: bool = False
    first: float = math.inf
    last: float = -math.inf
    moved_to: Memory | None = None
    offset: ir.Expr | None = None
    host: Memory | None = None

    @property
    def home(self) -> Memory:
        return self.moved_to.home if self.moved_to else self

    def move_to(self, other: Memory) -> None:
        self.moved_to = other
        other.first, other.last = min(self.first, other.first), max(self.last, other.last)


class Tensor(NamedTuple):
    memory: Memory
    shape: list[ir.Expr]
    dtype: str


@dataclass
class Call:
    """A call of a PrimFunc. `in_place` has the positions of each input and output that may be one array."""

    callee: str
    args: list[Tensor | ir.Expr]
    in_place: list[tuple[int, int]] = field(default_factory=list)


def _copier(tensors: Sequence[Tensor]) -> str:
    """The name of the function that copies these flat arrays. For a single one it takes any length."""
    if len(tensors) == 1:
        return f"copy_of_{tensors[0].dtype}"
    kinds = " ".join(f"{tensor.dtype} {tensor.shape[0]}" for tensor in tensors)
    return f"copies_{hashlib.sha256(kinds.encode()).hexdigest()[:16]}"


class MemoryPlan:
    """The plan of a function whose calls are explicit, and which has no constants and no control flow.

    Attributes:
        sizes: The variables that its parameters of shape type define.
        given: The memory of each tensor argument, and then of each result that replaces none.
    """

    def __init__(self, func: relax.Function, mod: tvm.IRModule) -> None:
        shapes = (param.ty for param in func.params if isinstance(param.ty, relax.ShapeType))
        self.sizes: list[ir.Var] = [size for shape in shapes for size in shape.values]
        params = [param for param in func.params if isinstance(param.ty, relax.TensorType)]
        known = {param: _new_tensor(param.ty, is_callers=True) for param in params}
        self.given = [known[param].memory for param in params]
        self.calls: list[Call] = []
        for binding in nodes_in(func.body, relax.VarBinding):
            known[binding.var] = self._read(binding.value, known, mod)
        results = self._read(func.body.body, known, mod)
        updates = {position: known[param].memory for position, param in updates_of(func).items()}
        for result in results:
            result.memory.last = math.inf
        self._reuse_inputs()
        arguments = len(self.given)
        self._deliver(results, updates)
        self.arena_bytes = self._lay_out(self.given[arguments:])

    def _read(self, value: ir.Expr, known: dict[ir.Var, Any], mod: tvm.IRModule) -> Any:
        """The value's tensor, or a list for a tuple. A call has no value, and is added to the plan."""
        if isinstance(value, ir.Var):
            return known[value]
        if isinstance(value, relax.Tuple):
            return [self._read(each, known, mod) for each in value.fields]
        if isinstance(value, relax.TupleGetItem):
            return known[value.tuple_value][value.index]
        if name_of(value) == "relax.builtin.alloc_tensor":
            return _new_tensor(value.ty)
        if name_of(value) == "relax.reshape":
            return known[value.args[0]]._replace(shape=list(value.ty.shape.values))
        args = [arg if ir.is_prim_expr(arg) else known[arg] for arg in value.args]
        self._append(Call(value.op.name_hint, args, in_place_pairs(mod[value.op])))
        return None

    def _append(self, call: Call) -> None:
        for memory in (arg.memory.home for arg in call.args if isinstance(arg, Tensor)):
            memory.first, memory.last = min(memory.first, len(self.calls)), max(memory.last, len(self.calls))
        self.calls.append(call)

    def _overwritable(self, number: int, memory: Memory) -> list[Memory]:
        """The outputs that a call may write over this input, if no later call reads it."""
        call = self.calls[number]
        homes = [arg.memory.home if isinstance(arg, Tensor) else None for arg in call.args]
        places = [i for i, home in enumerate(homes) if home is memory]
        if memory.last != number or len(places) != 1:
            return []
        return [call.args[output].memory.home for source, output in call.in_place if source == places[0]]

    def _reuse_inputs(self) -> None:
        """Lets a scatter update an intermediate tensor where it is."""
        for number, call in enumerate(self.calls):
            for source, _ in call.in_place:
                memory = call.args[source].memory.home
                if not memory.is_callers and (outputs := self._overwritable(number, memory)):
                    outputs[0].move_to(memory)

    def _deliver(self, results: list[Tensor], updates: dict[int, Memory]) -> None:
        """Computes each result in the caller's memory if it can, and else copies it there."""
        homes = [updates.get(i) or Memory(x.memory.size, is_callers=True) for i, x in enumerate(results)]
        self.given += [home for i, home in enumerate(homes) if i not in updates]
        copies = []
        for i in sorted(range(len(results)), key=lambda i: i not in updates):
            result, home = results[i], homes[i]
            memory = result.memory.home
            if memory is home:
                continue
            if not memory.is_callers and self._is_free(home, memory):
                memory.move_to(home)
            elif memory in updates.values() and i in updates:  # Another copy may overwrite it first.
                saved = Memory(memory.size)
                self._copy((result, saved))
                copies.append((result._replace(memory=saved), home))
            elif i in updates:
                copies.append((result, home))
            else:
                self._copy((result, home))
        small = [(x, home) for x, home in copies if 0 < (constant(x.memory.size) or 0) <= _SMALL_BYTES]
        for first in range(0, len(small), _MOST_COPIES):  # such as a counter in each of a model's layers
            self._copy(*small[first : first + _MOST_COPIES])
        for copy in copies:
            if not any(copy[1] is home for _, home in small):
                self._copy(copy)

    def _is_free(self, home: Memory, memory: Memory) -> bool:
        """Whether nothing needs what `home` holds once `memory` is first written."""
        return home.last < memory.first or memory in self._overwritable(int(memory.first), home)

    def _copy(self, *copies: tuple[Tensor, Memory]) -> None:
        sources = [tensor._replace(shape=[_count(tensor.shape)]) for tensor, _ in copies]
        targets = [source._replace(memory=to) for source, (_, to) in zip(sources, copies, strict=True)]
        self._append(Call(_copier(sources), [*sources, *targets]))

    def _lay_out(self, results: list[Memory]) -> ir.Expr:
        """Gives each intermediate tensor a place, which others use before and after it."""
        tensors = (arg for call in self.calls for arg in call.args if isinstance(arg, Tensor))
        own = [x for x in dict.fromkeys(tensor.memory.home for tensor in tensors) if not x.is_callers]
        fixed = [memory for memory in own if constant(memory.size) is not None]
        end = tirx.const(_pack(fixed, [x for x in results if constant(x.size)]), "int64")
        slots: list[list[Memory]] = []
        for memory in (memory for memory in own if constant(memory.size) is None):
            same = (slot for slot in slots if tvm_ffi.structural_equal(slot[0].size, memory.size))
            if slot := next((slot for slot in same if slot[-1].last < memory.first), None):
                slot.append(memory)
            else:
                slots.append([memory])
        analyzer = tvm.sym.Analyzer()
        for slot in slots:
            for memory in slot:
                memory.offset = end
            end = analyzer.simplify(end + tirx.ceildiv(slot[0].size, _ALIGNMENT) * _ALIGNMENT)
        return end


def _pack(memories: list[Memory], hosts: list[Memory]) -> int:
    """Places each memory in the lowest gap, the largest first. Returns the arena's size."""
    taken: dict[Memory | None, list[tuple[int, int, Memory]]] = defaultdict(list)
    hosts = sorted(hosts, key=lambda host: -int(host.size))[:_MOST_HOSTS]
    for memory in sorted(memories, key=lambda memory: -int(memory.size)):
        size = int(memory.size) + -int(memory.size) % _ALIGNMENT
        for host in (*(host for host in hosts if memory.last < host.first), None):
            offset = 0
            for start, end, other in taken[host]:
                if other.first <= memory.last and memory.first <= other.last and start < offset + size:
                    offset = max(offset, end)
            if host is None or offset + size <= int(host.size):
                break
        memory.host, memory.offset = host, tirx.const(offset, "int64")
        bisect.insort(taken[host], (offset, offset + size, memory), key=lambda place: place[0])
    return max((end for _, end, _ in taken[None]), default=0)


def _count(shape: list[ir.Expr]) -> ir.Expr:
    return math.prod(shape, start=tirx.const(1, "int64"))


def _new_tensor(kind: relax.TensorType, is_callers: bool = False) -> Tensor:
    shape, dtype = list(kind.shape.values), kind.dtype.dtype
    size = tvm.sym.Analyzer().simplify(_count(shape) * dtype.itemsize)
    return Tensor(Memory(size, is_callers), shape, str(dtype))
