"""Lowers the functions of a large module side by side, in forked processes.

A fork has the caller's pass context and everything that it has registered with TVM, and needs no imports.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

import tvm
from tvm import ir
from tvm_ffi.serialization import from_json_graph_str

from ..build.toolchain import jobs
from ..core.errors import warnings_so_far
from ..ir.nodes import nodes_in, prim_funcs

Lower = Callable[[tvm.IRModule], tvm.IRModule]

ENTRY = "tirx.is_entry_func"
_LEAST_FUNCTIONS, _MOST_WORKERS = 8, 16
_task: list[tuple[tvm.IRModule, Lower]] = []  # in a worker


def lowered_side_by_side(mod: tvm.IRModule, lower: Lower) -> tvm.IRModule:
    """`lower(mod)`. If a worker warns or fails, this process does it all again, and so warns or raises."""
    is_watched = bool(tvm.transform.PassContext.current().instruments)
    if len(mod.functions) >= _LEAST_FUNCTIONS and not is_watched and _are_apart(mod) and jobs() > 1:
        with contextlib.suppress(Exception):
            return _in_workers(mod, lower)
    return lower(mod)


def _are_apart(mod: tvm.IRModule) -> bool:
    """Whether all are PrimFuncs that keep their names and call no other."""
    functions = prim_funcs(mod)
    return len(functions) == len(mod.functions) and all(
        func.attrs.get("global_symbol") == name and not nodes_in(func.body, ir.GlobalVar)
        for name, func in functions
    )


def _in_workers(mod: tvm.IRModule, lower: Lower) -> tvm.IRModule:
    sizes = {name: len(nodes_in(func.body, ir.TensorLoad)) for name, func in prim_funcs(mod)}
    count, fork = min(jobs(), len(sizes), _MOST_WORKERS), multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(count, fork, _start, (mod, lower))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which a worker does not use
            texts = {name: pool.submit(_lowered, name) for name in sorted(sizes, key=lambda n: -sizes[n])}
        with ThreadPoolExecutor(count) as threads:
            opened = {name: threads.submit(_opened, text) for name, text in texts.items()}
        parts = [opened[name].result() for name in sizes]
    finally:
        pool.shutdown(cancel_futures=True)
    functions = {name: func for part in parts for name, func in prim_funcs(part)}
    if len(functions) != sum(len(part.functions) for part in parts):
        raise NameError("A kernel has the name of another function.")
    return tvm.IRModule(functions, attrs=mod.attrs, global_infos=mod.global_infos)


def _opened(text: Future[str]) -> tvm.IRModule:
    return from_json_graph_str(text.result())


def _start(mod: tvm.IRModule, lower: Lower) -> None:
    gc.freeze()  # The caller's garbage may hold GPU memory, which a fork cannot free.
    warnings.simplefilter("error")
    _task.append((mod, lower))
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _lowered(name: str) -> str:
    (mod, lower), before = _task[0], warnings_so_far()
    alone = lower(tvm.IRModule({name: mod[name]}, attrs=mod.attrs))
    if warnings_so_far() != before:
        raise UserWarning(name)
    if ENTRY not in mod[name].attrs:  # TVM marks a lone function.
        alone[name] = alone[name].without_attr(ENTRY)
    return str(ir.save_json(tvm.IRModule(dict(prim_funcs(alone)))))
