"""Tuning records: a folder that holds MetaSchedule's JSON database.

A record of `ma.tune` has a trace that only annotates the root block with a choice. Any other trace is a
schedule that the user's own search found, and is replayed.
"""

import functools
import json
import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.target import Target

from .choices import KEY, Choice, decode
from .errors import MemaccessError

FILES = ("database_workload.json", "database_tuning_record.json")
FAILED = 1e10  # MetaSchedule's seconds for a candidate that did not run
_READ_ERRORS = (OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError)
_EXTREMA = {"tirx.memaccess.maximum": tirx.Max, "tirx.memaccess.minimum": tirx.Min}
MARGIN = 1.02  # by which another choice must beat the default, since less may be noise


@dataclass(frozen=True)
class Record:
    choice: Choice | None
    trace: Any  # as JSON
    seconds: float


def with_root(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function with a root block, which a script without blocks lacks and an annotation needs."""
    if isinstance(func.body, s_tir.SBlockRealize):
        return func
    return func.with_body(s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", func.body)))


def _function_key(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function as records identify it: without its name and its options."""
    return tirx.PrimFunc(func.params, with_root(func).body, func.ret_type)


def _outline(key: tirx.PrimFunc) -> tirx.PrimFunc:
    """What a choice depends on. Fusion may change the order of buffers, the regions, and a `max` at NaN."""

    def plain_call(call: ir.Call) -> ir.Expr:
        extremum = _EXTREMA.get(getattr(call.op, "name", ""))
        return extremum(*call.args) if extremum else call

    def plain_block(block: s_tir.SBlock) -> s_tir.SBlock:
        buffers = sorted(block.alloc_buffers, key=lambda buffer: order.get(buffer, -1))
        rest = block.init, buffers, block.match_buffers, block.annotations
        return s_tir.SBlock(block.iter_vars, [], [], block.name_hint, block.body, *rest)

    stores: list[tirx.BufferStore] = []
    tvm_ffi.structural_walk(key.body, (tirx.BufferStore, stores.append))
    order = {store.buffer: i for i, store in enumerate(stores)}
    return key.with_body(
        tvm_ffi.structural_map(key.body, [(ir.Call, plain_call), (s_tir.SBlock, plain_block)])
    )


def _target_key(target: Target) -> tuple[str, str]:
    """The target as records identify it. sm_90a only adds instructions to sm_90, so they share records."""
    return target.kind.name, re.sub(r"^(sm_\d+)[af]$", r"\1", str(target.attrs.get("arch", "")))


def records_for(folder: str | Path, func: tirx.PrimFunc, target: Target) -> list[Record]:
    try:
        stamps = tuple((path.stat().st_mtime_ns, path.stat().st_size) for path in _paths(folder))
    except OSError as error:
        raise MemaccessError(
            f"There are no tuning records in {folder}: {error}. Give the work_dir of ma.tune."
        ) from None
    key = _function_key(func)
    outline = _outline(key)
    found = _read(str(folder), stamps).get((tvm_ffi.structural_hash(outline), _target_key(target)), [])
    return [
        record for own, record in found if tvm_ffi.structural_equal(own, outline if record.choice else key)
    ]


def best_of(records: list[Record]) -> Record | None:
    ran = (record for record in records if record.seconds < FAILED)
    return min(ran, key=lambda r: r.seconds * (1 if r.choice == Choice() else MARGIN), default=None)


def tuned(func: tirx.PrimFunc, target: Target, folder: Any, may_schedule: bool) -> tirx.PrimFunc:
    """The function with its best record applied: a choice attached, or a schedule replayed."""
    if folder is None or KEY in func.attrs:
        return func
    best = best_of([r for r in records_for(folder, func, target) if r.choice or may_schedule])
    if best and not best.choice:
        sch = s_tir.Schedule(func)
        try:
            s_tir.schedule.Trace.apply_json_to_schedule(best.trace, sch)
        except _READ_ERRORS as error:
            raise _damaged(folder, error) from error
        func = sch.mod["main"]
    return func.with_attr(KEY, ((best and best.choice) or Choice()).encode())


def _paths(folder: str | Path) -> list[Path]:
    return [Path(folder, name) for name in FILES]


def _whole_lines(path: Path) -> bytes:
    """The file's bytes, without the half line that a killed writer may have left."""
    head, newline, last = path.read_bytes().rpartition(b"\n")
    try:
        json.loads(last)
    except ValueError:
        return head + newline
    return head + newline + last + b"\n"


def _json_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in _whole_lines(path).splitlines() if line.strip()]


@functools.lru_cache(8)
def _read(folder: str, stamps: Any) -> dict[Any, list[tuple[tirx.PrimFunc, Record]]]:
    """The folder's records, by function and target. TVM's JSONDatabase would replay every trace."""
    from tvm.s_tir.meta_schedule.database import Workload

    found: dict[Any, list[tuple[tirx.PrimFunc, Record]]] = {}
    try:
        workloads, rows = map(_json_lines, _paths(folder))
        keys = [_function_key(*Workload.from_json(row).mod.functions.values()) for row in workloads]
        outlines = list(map(_outline, keys))
        hashes = list(map(tvm_ffi.structural_hash, outlines))
        for number, (trace, seconds, target, _) in rows:
            record = Record(_choice_in(trace), trace, statistics.median(map(float, seconds or [FAILED])))
            if not record.seconds >= 0 or number < 0:
                raise ValueError(f"a record has the time {record.seconds} and the workload {number}")
            if target is not None:  # Without one, nothing says which GPU it suits.
                entry = hashes[number], _target_key(Target(target))
                found.setdefault(entry, []).append(((outlines if record.choice else keys)[number], record))
    except _READ_ERRORS as error:
        raise _damaged(folder, error) from error
    return found


def _damaged(folder: Any, error: Exception) -> MemaccessError:
    cause = " ".join(str(error).strip().splitlines()[-1:])[:200]
    return MemaccessError(
        f"Cannot read the tuning records in {folder}: they are damaged ({cause}). "
        "Tune again into an empty folder."
    )


def _choice_in(trace: Any) -> Choice | None:
    for name, inputs, attributes, _ in trace[0]:
        if name == "Annotate" and attributes == [KEY]:
            return decode(inputs[1][1:-1])  # TVM puts quotes around a string, and escapes nothing.
    return None


class Writer:
    """Writes tuning records. It appends each at once, so that a run that is killed loses nothing."""

    def __init__(self, folder: str | Path) -> None:
        from tvm.s_tir.meta_schedule import database

        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            for path in _paths(folder):
                path.open("ab").close()
            _read.__wrapped__(str(folder), None)
            for path in _paths(folder):
                with path.open("r+b") as file:
                    whole = _whole_lines(path)
                    file.truncate(len(whole))
                    file.seek(max(len(whole) - 1, 0))
                    file.write(whole[-1:])
        except OSError as error:
            raise MemaccessError(f"Cannot keep tuning records in {folder}: {error}.") from None
        self._record_type, self._database = database.TuningRecord, database.JSONDatabase(work_dir=str(folder))

    def add(self, func: tirx.PrimFunc, target: Target, choice: Choice, seconds: list[float]) -> None:
        key = _function_key(func)
        workload = self._database.commit_workload(tvm.IRModule({"main": key}))
        sch = s_tir.Schedule(key)
        sch.annotate(sch.get_sblock(key.body.block.name_hint), KEY, choice.encode())
        self._database.commit_tuning_record(self._record_type(sch.trace, workload, seconds, target, []))
