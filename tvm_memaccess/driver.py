"""`ma.compile`, and the steps that lead up to the lowering."""

from __future__ import annotations

import importlib
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from . import toolchain
from .options import Options, as_module, as_target, sm_of
from .passes.lowering import PIPELINE
from .passes.portability import without_hints
from .schedule.automatic import is_relax, prim_funcs, protected, scheduled, through_relax

STOCK = Options(rules=False)


def compile(mod: Any, target: Any, *, options: Options | None = None) -> Any:
    """Compile TIR or Relax as `tvm.compile` does, through the memaccess pipeline.

    Functions with no thread bindings are scheduled first, by `ma.rules()` or else by dlight; the others keep
    their schedule.
    Returns what `tvm.compile` returns, and leaves `mod` as it was.
    """
    target = as_target(target)
    mod = prepare(mod, target, options)
    lowered = through_relax(mod, target) if is_relax(mod) else mod
    return tvm.compile(lowered, target, relax_pipeline=None, tir_pipeline=PIPELINE)


def compile_baseline(mod: Any, target: Any) -> Any:
    """The user's schedules without their hints, or else dlight's, lowered by stock TVM."""
    target = as_target(target)
    mod = prepare(mod, target, STOCK)
    for name, func in prim_funcs(mod):
        mod[name] = without_hints(func)
    toolchain.find_headers()
    return tvm.compile(mod, target)


def prepare(mod: Any, target: Target, options: Options | None) -> tvm.IRModule:
    """A copy of `mod` that carries the options, and in which TIR that needs a schedule has one."""
    mod = as_module(mod, options)
    if "gpu" not in target.keys:
        return mod
    mod = protected(mod)
    return mod if is_relax(mod) else scheduled(mod, target)  # Relax must first fuse its operators.


def tir_of(mod: Any, target: Target, options: Options | None) -> tvm.IRModule:
    """The functions that `compile` would hand to the lowering, with their targets bound."""
    mod = prepare(mod, target, options)
    return bound(through_relax(mod, target) if is_relax(mod) else mod, target)


def bound(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The module's PrimFuncs, with their targets."""
    host = target.host or (target if target.kind.name == "llvm" else Target("llvm"))
    return tirx.transform.BindTarget(target.with_host(host))(
        tvm.IRModule(dict(prim_funcs(mod)), attrs=mod.attrs)
    )


def cuda_of_lowered(mod: tvm.IRModule) -> str:
    """The CUDA of what `lower` returned."""
    build, finish = importlib.import_module("tvm.tirx.build"), tirx.get_tir_pipeline(PIPELINE)[2]
    devices = build.split_host_device_mods(mod)[1].items()
    built = (build.codegen_build(finish()(kernels), target) for target, kernels in devices if sm_of(target))
    return "\n".join(module.inspect_source("cuda") for module in built)


def cuda_source(executable: Any) -> str:
    """The CUDA of all the kernels in what `compile` returned."""

    def sources(module: Any) -> list[str]:
        own = [module.inspect_source("cuda")] if module.kind == "cuda" else []
        return own + [source for inner in module.imports for source in sources(inner)]

    return "\n".join(sources(executable.mod))
