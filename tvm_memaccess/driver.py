"""`ma.compile`, and the steps that lead up to the lowering."""

from __future__ import annotations

import inspect
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from . import toolchain
from .analysis.reader import is_launch
from .errors import MemaccessError
from .options import Options, options_of
from .passes.lowering import PIPELINE
from .passes.portability import without_hints
from .schedule.rules import rules

STOCK = Options(rules=False)


def compile(mod: Any, target: Any, *, options: Options | None = None) -> Any:
    """Compile TIR or Relax as `tvm.compile` does, through the memaccess pipeline.

    Functions with no thread bindings are scheduled first, by `ma.rules()` or else by dlight; the others keep
    their schedule.
    Returns what `tvm.compile` returns, and leaves `mod` as it was.
    """
    target = as_target(target)
    return tvm.compile(prepare(mod, target, options), target, tir_pipeline=PIPELINE)


def compile_baseline(mod: Any, target: Any) -> Any:
    """The user's schedules without their hints, or else dlight's, lowered by stock TVM."""
    target = as_target(target)
    mod = prepare(mod, target, STOCK)
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            mod[name] = without_hints(func)
    toolchain.find_headers()
    return tvm.compile(mod, target)


def as_target(target: Any) -> Target:
    try:
        return Target(target)
    except (ValueError, TypeError) as error:
        raise MemaccessError(
            f"Cannot use {target!r} as a target. Pass a tvm.target.Target, "
            'or {"kind": "cuda", "arch": "sm_90"}.'
        ) from error


def is_relax(mod: Any) -> bool:
    return isinstance(mod, tvm.IRModule) and any(
        isinstance(f, relax.Function) for f in mod.functions.values()
    )


def prepare(mod: Any, target: Target, options: Options | None) -> tvm.IRModule:
    """A copy of `mod` that carries the options, and in which TIR that needs a schedule has one."""
    if isinstance(mod, tirx.PrimFunc):
        mod = tvm.IRModule.from_expr(mod)
    if not isinstance(mod, tvm.IRModule):
        hint = " Pass sch.mod." if isinstance(mod, tvm.s_tir.Schedule) else ""
        raise MemaccessError(f"Expected a PrimFunc or an IRModule, and got a {type(mod).__name__}.{hint}")
    if not isinstance(options, Options | None):
        raise MemaccessError(f"options must be an ma.Options, and is a {type(options).__name__}.")
    mod = options.attach(mod) if options else mod.clone()
    if "gpu" not in target.keys:
        return mod
    _name_frozen_modules()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and not _needs_schedule(func):
            mod[name] = func.with_attr("tirx.is_scheduled", True)
    if is_relax(mod):  # Its own pipeline applies the same rules, once operators are fused.
        return mod
    gpu = dlight.gpu
    with target:
        for name, func in mod.functions_items():
            if isinstance(func, tirx.PrimFunc) and options_of(func, mod).rules:
                mod[name] = dlight.ApplyDefaultSchedule(*rules())(tvm.IRModule({name: func}))[name]
        stock = (
            gpu.Matmul(),
            gpu.GEMV(),
            gpu.Reduction(),
            gpu.Transpose(),
            gpu.GeneralReduction(),
            gpu.Fallback(),
        )
        return dlight.ApplyDefaultSchedule(*stock)(mod)


def _name_frozen_modules() -> None:
    """Spare dlight minutes when it first imports its tensor-core intrinsics.

    The script parser calls inspect.stack() for each of them, and for every frame of the import system
    `inspect` searches all loaded modules in vain, of which CuPy and torch bring thousands.
    """
    cache = getattr(inspect, "modulesbyfile", {})
    for name in ("importlib._bootstrap", "importlib._bootstrap_external", "runpy"):
        cache.setdefault(f"<frozen {name}>", name)


def _needs_schedule(func: tirx.PrimFunc) -> bool:
    def binds(stmt: Any) -> Any:
        bound = is_launch(stmt) or getattr(stmt, "kind", None) == tirx.ForKind.THREAD_BINDING
        return tvm_ffi.VisitInterrupt() if bound else None

    on_host = "gpu" not in func.attrs["target"].keys if "target" in func.attrs else False
    has_blocks = isinstance(func.body, tvm.s_tir.SBlockRealize)
    return (
        has_blocks
        and not on_host
        and not tvm_ffi.structural_walk(func.body, ((tirx.For, tirx.AttrStmt), binds))
    )


def tir_of(mod: Any, target: Target, options: Options | None) -> tvm.IRModule:
    """The functions that `compile` would hand to the lowering, with their targets bound."""
    mod = prepare(mod, target, options)
    return bound(through_relax(mod, target) if is_relax(mod) else mod, target)


def through_relax(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    with target:
        return (
            relax.get_default_pipeline(target) if "gpu" in target.keys else relax.get_pipeline("default")
        )(mod)


def bound(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The module's PrimFuncs, with their targets."""
    functions = {name: func for name, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)}
    host = target.host or (target if target.kind.name == "llvm" else Target("llvm"))
    return tirx.transform.BindTarget(target.with_host(host))(tvm.IRModule(functions, attrs=mod.attrs))


def cuda_source(executable: Any) -> str:
    """The CUDA of all the kernels in what `compile` returned."""

    def sources(module: Any) -> list[str]:
        own = [module.inspect_source("cuda")] if module.kind == "cuda" else []
        return own + [source for inner in module.imports for source in sources(inner)]

    return "\n".join(sources(executable.mod))
