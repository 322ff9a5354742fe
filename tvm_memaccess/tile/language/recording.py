"""Records operations while a kernel's Python runs, and finds which tiles a loop carries from trip to trip.

A loop's body runs three times. A tile that the second run reads from the first is carried, and starts as what
the first read in its place. The third run confirms that nothing else changes.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import tvm_ffi
from tvm import ir

from ...core.errors import MemaccessError
from ...ir.build import substitute, twin
from ..program import Assign, Loop, Map, Op, Walk, every, mistake, read, shape_of

T = TypeVar("T", bound=Op)

_FOLDER = str(Path(__file__).parent.parent)
_current: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def _authors_frame() -> FrameType:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_FOLDER):
        frame = frame.f_back
    assert frame
    return frame


def authors_line() -> str:
    frame = _authors_frame()
    return f"{' '.join(Path(frame.f_code.co_filename).name.split())}:{frame.f_lineno}"


class Handle:
    """What an author's variable holds of a tile."""

    def __init__(self, op: Op) -> None:
        self.buffer = recorder().add(op).result
        recorder().handles.append(weakref.ref(self))


def refused(words: str) -> MemaccessError:
    return mistake(authors_line(), words)


def recorder() -> Recorder:
    if (found := _current.get()) is None:
        raise refused("tiles exist only while a function under @ma.tile.kernel runs. Move this into one")
    return found


@contextlib.contextmanager
def recording() -> Iterator[list[Op]]:
    """Yields the list that gets the operations. Tiles end up with their variables' names."""
    own = Recorder()
    token = _current.set(own)
    try:
        yield (ops := own.scopes[0][1])
        own.require_innermost(ops)
        named = {tile: ir.Var(name, tile.ty) for tile, name in own.names.items()}
        for op in every(ops):
            op.args, op.result = list(substitute(op.args, named)), named.get(op.result, op.result)
    finally:
        _current.reset(token)


class Recorder:
    def __init__(self) -> None:
        self.scopes: list[tuple[str, list[Op]]] = [("", [])]  # each with the line that opens it
        self.handles: list[weakref.ref[Any]] = []
        self.names: dict[ir.Var, str] = {}  # the first of the author's variables that held each tile
        self._visible: set[ir.Var] = set()
        self._renamed: dict[ir.Var, ir.Var] = {}  # After its loop, a carried tile has another buffer.
        self._counters: dict[tuple[int, str], ir.Var] = {}

    @property
    def in_walk(self) -> bool:
        return len(self.scopes) > 1

    def add(self, op: T) -> T:
        op.line = op.line or authors_line()
        for name, tile in self._variables().items():
            self.names.setdefault(tile, name)
        op.args = list(substitute(op.args, {tile: self.visible(tile) for tile in op.sources}))
        self.scopes[-1][1].append(op)
        if op.result is not None:
            self._visible.add(op.result)
        return op

    def _latest(self, tile: ir.Var) -> ir.Var:
        while tile in self._renamed:
            tile = self._renamed[tile]
        return tile

    def _variables(self) -> dict[str, ir.Var]:
        """The tile in each of the author's variables that has one which may be used here."""
        held = {name: x.buffer for name, x in _authors_frame().f_locals.items() if isinstance(x, Handle)}
        return {name: tile for name in held if (tile := self._latest(held[name])) in self._visible}

    def visible(self, tile: ir.Var) -> ir.Var:
        if (tile := self._latest(tile)) not in self._visible:
            cause = "this uses a tile from a loop or a walk that has ended, or from another kernel"
            raise refused(f"{cause}. To keep a loop's tile, set it before the loop and update it inside")
        return tile

    def require_innermost(self, ops: list[Op]) -> None:
        line, innermost = self.scopes[-1]
        if innermost is not ops:
            raise mistake(line, "this loop is left by break or return. Give it the right end instead")

    @contextlib.contextmanager
    def _scope(self, line: str) -> Iterator[list[Op]]:
        ops: list[Op] = []
        self.scopes.append((line, ops))
        yield ops
        self.require_innermost(ops)
        self.scopes.pop()

    def _forget(self, ops: list[Op]) -> None:
        self._visible -= set(_results(ops))

    def walk(self, op: Walk) -> Iterator[None]:
        """Yields once, for the operations of a task."""
        if self.in_walk:
            raise refused("a walk cannot stand inside another. Give one walk more axes, or use tile.loop")
        with self._scope(self.add(op).line) as op.body:
            yield
        self._forget(op.body)

    def loop(self, trips: ir.Expr) -> Iterator[ir.Var]:
        """Yields the trip's number for each run of the body."""
        line = authors_line()
        dtype = str(trips.ty.dtype)
        var = self._counters.setdefault((len(self.scopes), dtype), ir.Var("trip", dtype))
        runs, ends = [], [len(self.handles)]
        at_start = self._variables()
        for _ in range(3):
            with self._scope(line) as ops:
                yield var
            runs.append(ops)
            ends.append(len(self.handles))
        first, second, body = runs
        starts = _starts(first, second)
        _require_repeat(first, second, starts)
        _require_repeat(second, body, dict(zip(_results(second), _results(first), strict=True)))
        for ops in runs:
            self._forget(ops)
        carried, started = {}, {}
        for once, before, last in zip(*map(_results, runs), strict=True):
            if once in starts:
                carried[before] = self._renamed[last] = own = twin(last)
                started[own] = starts[once]
                self.names[own] = self.names.get(starts[once], last.name)
                shape = shape_of(own)
                self.add(Map(args=[read(starts[once])], shape=shape, result=own, line=line))
                body.append(Assign(args=[read(last)], shape=shape, result=own, line=line))
        for op in every(body):
            op.args = list(substitute(op.args, carried))
        self.add(Loop(args=[trips], var=var, body=body, line=line))
        for name, tile in self._variables().items():
            if name in at_start and not started.get(tile, tile).same_as(at_start[name]):
                cause = f"this loop sets {name} without reading it, so it would be lost if there are no trips"
                raise mistake(line, f"{cause}. Use another name in the loop, or update it with tile.where")
        if _is_kept(self.handles[ends[0] : ends[1]]):
            cause = "a tile of one trip is kept for longer than the next, as in a list"
            raise mistake(line, f"{cause}. A loop carries only variables that each trip computes anew")


def _results(ops: list[Op]) -> list[ir.Var]:
    return [op.result for op in every(ops) if op.result is not None and not isinstance(op, Assign)]


def _is_kept(handles: list[weakref.ref[Any]]) -> bool:
    if any(handle() is not None for handle in handles):
        gc.collect()
    return any(handle() is not None for handle in handles)


def _starts(first: list[Op], second: list[Op]) -> dict[ir.Var, ir.Var]:
    """For each tile of the first run that the second reads, what the first read there."""
    own = set(_results(first))
    starts = {}
    for once, again in zip(every(first), every(second), strict=False):
        if (type(once), once.line) != (type(again), again.line):
            break
        for start, tile in zip(once.sources, again.sources, strict=False):
            if tile in own and start not in own:
                if (start.dtype, shape_of(start)) != (tile.dtype, shape_of(tile)):
                    before, after = (
                        f"{x.dtype} of {' by '.join(map(str, shape_of(x)))}" for x in (start, tile)
                    )
                    cause = f"a tile that this reads is {before} before the loop, and {after} after one trip"
                    hint = ". Indices are int64 where sizes are symbolic" if tile.dtype == "int64" else ""
                    raise mistake(
                        again.line, f"{cause}. Start it with the type and shape that it keeps{hint}"
                    )
                starts[tile] = start
    return starts


def _require_repeat(earlier: list[Op], later: list[Op], before: dict[ir.Var, ir.Var]) -> None:
    """Raises unless the later run is the earlier one, given what stands `before` each tile of that."""
    old, new = list(every(earlier)), list(every(later))
    mapping = before | dict(zip(_results(later), _results(earlier), strict=False))

    def traits(op: Op) -> list[Any]:
        return [
            type(op),
            op.line,
            op.shape,
            *(getattr(op, name, None) for name in ("how", "axis", "is_exclusive")),
        ]

    pairs = zip(old, new, strict=False)
    differing = (
        again
        for once, again in pairs
        if traits(once) != traits(again)
        or not tvm_ffi.structural_equal(once.args, substitute(again.args, mapping))
    )
    if op := next(differing, None) or next(iter(old[len(new) :] + new[len(old) :]), None):
        raise mistake(
            op.line,
            "this differs from one trip of its loop to the next, but the body is recorded only once. "
            "Compute it from the loop's variable, or carry it in a tile that tile.full starts",
        )
