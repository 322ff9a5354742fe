"""Builds a module's PrimFuncs one by one: from the cache, once if they are equal, and side by side."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

import tvm
from tvm import ir, tirx

from ..core.errors import MemaccessError, warn
from ..core.options import OPTIONS
from ..graph.schedules import Unassembled
from ..ir.nodes import nodes_in, prim_funcs
from ..passes.lowering import ENTRY
from . import keys, workers
from .cache import Cache
from .kernel import Built, Goal, build_kernel, cached
from .progress import showing_progress
from .renaming import PLACEHOLDER, anonymous, renamed


@dataclass
class _Job:
    """A unit to build. `names` are those of the functions that it stands for, if it is anonymous."""

    unit: tvm.IRModule
    key: str | None = None
    names: list[str] = field(default_factory=list)


def build_functions(mod: tvm.IRModule, goal: Goal) -> list[Built]:
    """The units of the module's PrimFuncs, in its order."""
    if mod.attrs and mod.attrs.get("tirx.iket.enabled"):  # Its events are numbered over a whole module.
        raise MemaccessError('A module cannot be profiled by IKET here. Compile it with tir_pipeline="tirx".')
    functions = {mod.get_global_var(name): func for name, func in prim_funcs(mod)}
    # TVM marks a module's lone function, and so it would mark each unit's.
    marked = tirx.transform.AnnotateEntryFunc()(tvm.IRModule(functions))
    entries = {name for name, func in prim_funcs(marked) if ENTRY in func.attrs}
    cache = None if keys.is_watched() else Cache.configured()
    units = _units(mod)
    jobs = _jobs(units, goal, cache)
    results: dict[str, Built] = {}
    for job, built in zip(jobs, _run(jobs, goal, cache), strict=True):
        results |= {name: renamed(built, name) for name in job.names} or {_name_of(job.unit): built}
    builts = [_with_entries(results[_name_of(unit)], entries) for unit in units]
    for built in builts:
        for message in built.warnings:
            warn(message)
    return builts


def _name_of(unit: tvm.IRModule) -> str:
    return prim_funcs(unit)[0][0]


def _units(mod: tvm.IRModule) -> list[tvm.IRModule]:
    """A module for each function, and one for all that call each other or whose kernels' names clash."""
    functions = prim_funcs(mod)
    symbols = {str(func.attrs.get("global_symbol", name)): name for name, func in functions}
    tied = set()
    for name, func in functions:
        if callees := nodes_in(func.body, ir.GlobalVar):
            tied.update([name, *(callee.name_hint for callee in callees)])
    for symbol, name in symbols.items():
        for taken in (symbol, name):
            owner = taken.rpartition("_kernel")[0]
            if owner in symbols:
                tied.update([name, symbols[owner]])
    groups: dict[str | None, dict[ir.GlobalVar, tirx.PrimFunc]] = {}
    for name, func in functions:
        groups.setdefault(None if name in tied else name, {})[mod.get_global_var(name)] = func
    attrs = {OPTIONS: mod.attrs[OPTIONS]} if OPTIONS in mod.attrs else {}
    return [tvm.IRModule(group, attrs=attrs) for group in groups.values()]


def _jobs(units: list[tvm.IRModule], goal: Goal, cache: Cache | None) -> list[_Job]:
    """A unit is anonymous only if the cache or an equal unit will use its result."""
    if not cache and len(units) == 1:
        return [_Job(units[0])]
    jobs: dict[object, _Job] = {}
    named = {_name_of(unit): unit for unit in units}
    for name, unit in named.items():
        nameless = anonymous(unit)
        key = keys.of_unit(unit if nameless is None else nameless, goal)
        if nameless is None or key is None:
            jobs[key or name] = _Job(unit, key)
        else:
            jobs.setdefault(key, _Job(nameless, key)).names.append(name)
    return [_Job(named[job.names[0]]) if not cache and len(job.names) == 1 else job for job in jobs.values()]


def _run(jobs: list[_Job], goal: Goal, cache: Cache | None) -> list[Built]:
    def build(number: int) -> Built:
        with _naming_errors(jobs[number].names):
            return build_kernel(jobs[number].unit, goal, cache, jobs[number].key)

    done: dict[int, Built] = {}
    with showing_progress("building kernels", len(jobs)) as advance:
        for number, job in enumerate(jobs):
            if cache and job.key and (built := cached(job.key, goal, cache)):
                done[number] = built
                advance()
        misses = [number for number in range(len(jobs)) if number not in done]
        for number, built in workers.each_of(build, misses, may_fork=not keys.is_watched()):
            done[number] = built
            advance()
    if cache and misses:
        cache.trim()
    return [done[number] for number in range(len(jobs))]


@contextlib.contextmanager
def _naming_errors(names: list[str]) -> Iterator[None]:
    """Puts the function's name back in an error's message."""
    try:
        yield
    except Exception as error:
        for name in names[:1]:
            error.args = tuple(x.replace(PLACEHOLDER, name) if isinstance(x, str) else x for x in error.args)
        if isinstance(error, Unassembled):
            raise MemaccessError(str(error)) from error
        raise


def _with_entries(built: Built, entries: set[str]) -> Built:
    lowered = built.lowered.clone()
    for name, func in prim_funcs(lowered):
        if name not in entries and ENTRY in func.attrs:
            lowered[name] = func.without_attr(ENTRY)
    return dataclasses.replace(built, lowered=lowered)
