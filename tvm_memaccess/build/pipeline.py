"""Registers `tir_pipeline="memaccess"`."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx

from ..core.options import options_of
from ..core.records import tuned
from ..graph.schedules import Scheduler
from ..ir.nodes import prim_funcs
from ..passes.lowering import PIPELINE
from ..tile.stored import is_tile_kernel
from . import nvrtc
from .kernel import Goal
from .linking import joined
from .units import build_functions


def _lowered(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, func in prim_funcs(mod):
        target = func.attrs.get("target") or tvm.target.Target("llvm")
        mod[name] = tuned(func, target, options_of(func, mod).records, may_schedule=False)
        if is_tile_kernel(func):
            mod[name] = Scheduler(name, target, False, True).scheduled(
                options_of(func, mod).attach(mod[name])
            )
    return joined([built.lowered for built in build_functions(mod, Goal())], like=mod)


def _factory() -> tuple[Callable[[tvm.IRModule], tvm.IRModule], Callable[[], Any], Callable[[], Any]]:
    nvrtc.show_tvm_the_headers()  # With a GPU, TVM calls NVRTC as soon as the pipeline has run.
    _, finish_host, finish_device = tirx.get_tir_pipeline("s_tir")
    return _lowered, finish_host, finish_device


tirx.register_tir_pipeline(PIPELINE, _factory)
