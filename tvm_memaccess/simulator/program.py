"""Compiles a function to a flat list of instructions, so that each thread can have its own position."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ..ir.nodes import loads_in, name_of, nodes_in
from . import operations
from .compiler import Code, Compiler, Gate
from .faults import Site, fault, first_true, unsupported
from .memory import Memory, Pointer
from .threads import Threads
from .values import Value, numpy_type

_JUMPS = {
    "tirx.break_loop": tirx.Break,
    "tirx.continue_loop": tirx.Continue,
    "tirx.thread_return": tirx.Return,
}


@dataclass
class Instruction:
    """One step. It runs `code`, and threads jump to `target` if that gives false, or if there is no code."""

    site: Site
    gate: Gate
    code: Code | None
    target: int | None = None
    counted: bool = False  # It closes a loop that no thread can leave early, and so ends by itself.
    may_wait: bool = False  # It is in any other loop.


class Program:
    """One function's instructions.

    Attributes:
        written: Positions of the parameters through which it may store.
    """

    def __init__(self, name: str, func: tirx.PrimFunc, is_kernel: bool, flushes: bool = False) -> None:
        self.func, self.is_kernel = func, is_kernel
        self.compiler = compiler = Compiler(name, flushes)
        self.instructions: list[Instruction] = []
        self._exits: list[list[tuple[Any, Instruction]]] = [[]]  # for the function, and each open loop
        self._polled = {load.source for load in loads_in(nodes_in(func.body, tirx.While))}
        self._statement(func.body)
        for _, jump in self._exits.pop():
            jump.target = len(self.instructions)
        self.written = [i for i, param in enumerate(func.params) if param in compiler.written]
        if is_kernel and func.attrs.get("tirx.noalias"):
            compiler.read_only = set(func.params) - compiler.written

    @property
    def may_wait(self) -> bool:
        return any(instruction.may_wait for instruction in self.instructions)

    def variables(self, given: dict[ir.Var, Any]) -> list[Any]:
        return [given.get(var) for var in self.compiler.slots]

    def _add(self, code: Code | None, target: int | None = None) -> Instruction:
        self.instructions.append(Instruction(self.compiler.site, self.compiler.gate, code, target))
        return self.instructions[-1]

    def _statement(self, stmt: tirx.Stmt) -> None:
        compiler = self.compiler
        if isinstance(stmt, tirx.SeqStmt):
            for inner in stmt.seq:
                self._statement(inner)
            return
        compiler.begin(stmt)
        jump = _JUMPS.get(name_of(stmt.value) or "") if isinstance(stmt, tirx.Evaluate) else type(stmt)
        match stmt:
            case _ if jump in _JUMPS.values():
                self._exits[0 if jump is tirx.Return else -1].append((jump, self._add(None)))
            case tirx.BufferStore():
                value, assign = compiler.value(stmt.value), compiler.assignment(stmt.buffer, stmt.indices)
                self._add(lambda threads: assign(threads, value(threads)))
            case tirx.Evaluate():
                self._add(compiler.value(stmt.value))
            case tirx.Bind():
                self._add(compiler.binding(stmt.var, stmt.value))
            case tirx.DeclBuffer():
                self._add(compiler.binding(stmt.buffer, stmt.data))
            case tirx.AllocBuffer():
                self._allocate(stmt)
            case tirx.AttrStmt():
                self._attribute(stmt)
            case tirx.IfThenElse():
                self._branch(stmt)
            case tirx.For() | tirx.While():
                self._loop(stmt)
            case tirx.AssertStmt():
                self._assert(stmt)
            case _:
                raise unsupported(f"{type(stmt).__name__} statements, which {compiler.name} has")

    def _attribute(self, stmt: tirx.AttrStmt) -> None:
        if stmt.attr_key == "thread_extent":
            var, tag = stmt.node.var, str(stmt.node.thread_tag)
            slot, index = self.compiler.slot(var), operations.index_code(tag, numpy_type(var.ty.dtype))
            self._add(lambda threads: threads.set(slot, index(threads)))
        elif stmt.attr_key == "async_wait_queue_scope":
            self._add(operations.wait_code(int(stmt.body.value)))
        self._statement(stmt.body)
        if stmt.attr_key == "async_commit_queue_scope":
            self._add(operations.commit_copies)

    def _branch(self, stmt: tirx.IfThenElse) -> None:
        skip = self._add(self.compiler.value(stmt.condition))
        self._statement(stmt.then_case)
        if stmt.else_case is not None:
            over = self._add(None)
            skip.target = len(self.instructions)
            skip = over
            self._statement(stmt.else_case)
        skip.target = len(self.instructions)

    def _loop(self, stmt: tirx.For | tirx.While) -> None:
        compiler, site = self.compiler, self.compiler.site
        if isinstance(stmt, tirx.For):
            self._add(compiler.binding(stmt.loop_var, stmt.min))
        start = len(self.instructions)
        condition = stmt.loop_var < stmt.min + stmt.extent if isinstance(stmt, tirx.For) else stmt.condition
        self._exits.append([(tirx.Break, self._add(compiler.value(tirx.convert(condition))))])
        self._statement(stmt.body)
        end = len(self.instructions)
        compiler.site, compiler.gate = site, Gate.NONE
        if isinstance(stmt, tirx.For):
            step = 1 if stmt.step is None else stmt.step
            self._add(compiler.binding(stmt.loop_var, stmt.loop_var + step))
        self._add(None, start).counted = isinstance(stmt, tirx.For) and len(self._exits[-1]) == 1
        if not self.instructions[-1].counted:
            for instruction in self.instructions[start:]:
                instruction.may_wait = True
        for kind, jump in self._exits.pop():
            jump.target = end if kind is tirx.Continue else len(self.instructions)

    def _allocate(self, stmt: tirx.AllocBuffer) -> None:
        buffer, compiler = stmt.buffer, self.compiler
        scope, name = buffer.scope().partition(".")[0], buffer.name
        if scope == "wmma":
            return
        if scope not in (("local", "shared") if self.is_kernel else ("local", "global")):
            raise unsupported(f"{name}, which {compiler.name} allocates in {buffer.scope()} memory")
        if "tirx.volatile" in stmt.annotations and buffer in self._polled:
            compiler.polled.add(buffer)
        slot, extents = compiler.slot(buffer), [compiler.value(extent) for extent in buffer.shape]
        element = numpy_type(buffer.dtype).itemsize * buffer.dtype.lanes

        def allocate(threads: Threads) -> None:
            wave = threads.wave
            if wave.variables[slot] is None or scope == "global":  # A kernel allocates once, even in a loop.
                size = element * math.prod(int(extent(threads).data.max()) for extent in extents)
                if buffer.scope() == "shared.dyn":  # `T.SMEMPool` leaves its size to the launch.
                    size = size or threads.launch.dynamic_bytes
                memory = Memory(name, scope, size, {"local": wave.count, "shared": wave.blocks}.get(scope, 1))
                wave.variables[slot] = Pointer.to(memory)
                if buffer in compiler.wgmma_registers:
                    memory.wgmma_uses = operations.WgmmaUses(memory)
                if scope == "shared":
                    wave.shared.append(memory)
                    wave.launch.watch(memory)

        self._add(allocate)

    def _assert(self, stmt: tirx.AssertStmt) -> None:
        condition = self.compiler.value(stmt.condition)
        site = self.compiler.site
        advice = "".join(str(part.value) for part in stmt.message_parts) or "Check the arguments."

        def check(threads: Threads) -> None:
            holds: Value = condition(threads)
            if (row := first_true(holds.data[:, 0] == 0)) is not None:
                party = threads.party(row, "fails it", site)
                raise fault("assertion", "an assertion fails", [party], advice)

        self._add(check)
