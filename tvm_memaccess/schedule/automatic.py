"""Gives a schedule to the functions that have none, in TIR and within Relax's own pipeline."""

from __future__ import annotations

import inspect
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, s_tir, tirx
from tvm.relax.backend.cuda import pipeline as parts
from tvm.s_tir import dlight

from ..analysis.reader import is_launch
from ..decisions import Refusal
from ..intrinsics import ops
from ..options import options_of, sm_of
from ..passes.lowering import SCHEDULE
from ..records import tuned
from .rules import rules
from .workspaces import with_workspaces_in_relax

_SCHEDULED = "tirx.is_scheduled"
_OPAQUE = 8  # Relax's code for an operator that it must not fuse


def is_relax(mod: Any) -> bool:
    return isinstance(mod, tvm.IRModule) and any(
        isinstance(f, relax.Function) for f in mod.functions.values()
    )


def prim_funcs(mod: tvm.IRModule) -> list[tuple[Any, tirx.PrimFunc]]:
    return [(name, func) for name, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)]


def needs_schedule(func: tirx.PrimFunc) -> bool:
    def binds(stmt: Any) -> Any:
        bound = is_launch(stmt) or getattr(stmt, "kind", None) == tirx.ForKind.THREAD_BINDING
        return tvm_ffi.VisitInterrupt() if bound else None

    on_host = "gpu" not in func.attrs["target"].keys if "target" in func.attrs else False
    return (
        isinstance(func.body, s_tir.SBlockRealize)
        and not (on_host or func.attrs.get(_SCHEDULED))
        and not tvm_ffi.structural_walk(func.body, ((tirx.For, tirx.AttrStmt), binds))
    )


def protected(mod: tvm.IRModule) -> tvm.IRModule:
    """Keeps dlight from a user's schedules, and Relax from fusing away a function's requests."""
    name_frozen_modules()
    mod, in_relax = mod.clone(), is_relax(mod)
    for name, func in prim_funcs(mod):
        notes = func.body.block.annotations if isinstance(func.body, s_tir.SBlockRealize) else {}
        if in_relax and any(key.startswith("memaccess.") for key in notes):
            func = func.with_attr("op_pattern", _OPAQUE)
        mod[name] = func if needs_schedule(func) else func.with_attr(_SCHEDULED, True)
    return mod


def _is_reshape(func: tirx.PrimFunc, target: Any) -> bool:
    """Several that are fused look like one only after dlight has inlined them."""
    stores = ops.nodes_in(func.body, tirx.BufferStore)
    if not all(isinstance(store.value, ir.TensorLoad) for store in stores):
        return False
    with target:
        inlined = dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())(tvm.IRModule({"main": func}))["main"]
    return bool(relax.analysis.has_reshape_pattern(inlined))


def _by_the_first_rule(func: tirx.PrimFunc, sm: int) -> tirx.PrimFunc:
    causes: dict[str, None] = {}
    for rule in rules():
        try:
            return rule.rewritten(func, sm).with_attr(
                SCHEDULE, f"scheduled written by the {rule.write.__name__} rule"
            )
        except Refusal as refusal:
            causes[refusal.message] = None
    return func.with_attr(SCHEDULE, f"left-to-dlight no rule of ours takes it: {'; '.join(causes)}")


def with_our_rules(mod: tvm.IRModule, target: Any) -> tvm.IRModule:
    mod, in_relax = mod.clone(), is_relax(mod)
    for name, func in prim_funcs(mod):
        func = tuned(func, target, options_of(func, mod).records, needs_schedule(func))
        options = options_of(func, mod)
        # Relax will turn a reshape into a view, if it still recognises it.
        if (
            needs_schedule(func)
            and options.rules
            and sm_of(target)
            and not (in_relax and _is_reshape(func, target))
        ):
            func = _by_the_first_rule(options.attach(func), sm_of(func.attrs.get("target") or target))
        mod[name] = func if needs_schedule(func) else func.with_attr(_SCHEDULED, True)
    return mod


def scheduled(mod: tvm.IRModule, target: Any) -> tvm.IRModule:
    gpu = dlight.gpu
    stock = gpu.Matmul, gpu.GEMV, gpu.Reduction, gpu.Transpose, gpu.GeneralReduction, gpu.Fallback
    with target:
        return dlight.ApplyDefaultSchedule(*(rule() for rule in stock))(with_our_rules(mod, target))


def _relax_passes(target: Any) -> tuple[list[Any], list[Any]]:
    """TVM's own, cut where it is about to apply dlight."""
    passes = [
        *parts.library_dispatch_passes(target),
        *parts.legalize_passes(target),
        *parts.dataflow_lower_passes(target),
        *parts.finalize_passes(target),
    ]
    names = [step.info.name for step in passes]
    passes.insert(names.index("CallTIRRewrite") + 1, with_workspaces_in_relax)
    cut = names.index("ApplyDefaultSchedule")
    return passes[:cut], passes[cut:]


def fused(mod: tvm.IRModule, target: Any) -> tvm.IRModule:
    """A Relax module with a PrimFunc for each kernel."""
    with target:
        return tvm.transform.Sequential(_relax_passes(target)[0])(protected(mod))


def through_relax(mod: tvm.IRModule, target: Any) -> tvm.IRModule:
    with target:
        if "gpu" not in target.keys:
            return relax.get_pipeline("default")(mod)
        if not sm_of(target):
            return relax.get_default_pipeline(target)(mod)
        return tvm.transform.Sequential(_relax_passes(target)[1])(with_our_rules(fused(mod, target), target))


def name_frozen_modules() -> None:
    """Spare dlight minutes when it first imports its tensor-core intrinsics.

    The script parser calls inspect.stack() for each of them, and for every frame of the import system
    `inspect` searches all loaded modules in vain, of which CuPy and torch bring thousands.
    """
    cache = getattr(inspect, "modulesbyfile", {})
    for name in ("importlib._bootstrap", "importlib._bootstrap_external", "runpy"):
        cache.setdefault(f"<frozen {name}>", name)
