"""`ma.compile`: fuses Relax's operators, schedules each function, and hands the module to the lowering."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ..core.arch import arch_of, as_target
from ..core.decisions import SCHEDULE
from ..core.errors import MemaccessError, MemaccessWarning
from ..core.options import Options, as_module
from ..core.recursion import deep_recursion
from ..graph import automatic
from ..graph.automatic import is_relax
from ..graph.schedules import Unassembled
from ..ir.nodes import prim_funcs
from ..passes.codegen.fallbacks import without_hints
from ..passes.lowering import PIPELINE, lower
from . import nvrtc
from .entries import Entry
from .environment import name_frozen_modules
from .exporting import cuda_modules, exportable

Built = TypeVar("Built")


def compile(mod: Any, target: Any, *, options: Options | None = None) -> Any:
    """Compile TIR or Relax as `tvm.compile` does, through the memaccess pipeline.

    Loops with no thread bindings are scheduled first: by `ma.rules()`, or else by dlight, or else plainly.
    A schedule that fails at any step up to the assembler gives way to the next. Your own schedules stay.
    Returns what `tvm.compile` returns, and leaves `mod` as it was.
    """
    return compile_for(mod, as_target(target), options)


def compile_for(
    mod: Any,
    target: Target,
    options: Options | None,
    gpu: Target | None = None,
    steps: Callable[[tvm.IRModule, Target], tvm.IRModule] = automatic.finished,
    make: Callable[[tvm.IRModule], Any] | None = None,
) -> Any:
    """`compile`, with the code assembled for `gpu` if that is given.

    Args:
        steps: What a scheduled Relax module goes through.
        make: Makes the executable of what those return. By default, TVM does.
    """
    arch = str(_assembled_for(gpu or target).attrs.get("arch"))
    entry = Entry.of(mod, target, options, arch, steps.__name__)
    make = make or functools.partial(executable_of, target=target, gpu=gpu)

    def assemble(built: Any) -> None:
        if not tvm.get_global_func(
            "ffi.Module.create.cuda", allow_missing=True
        ):  # Else TVM has asked for it.
            for module in cuda_modules(built.mod):
                entry.cubin(module.inspect_source("cuda"))

    if (executable := entry.rebuilt(make)) is None:
        finish = functools.partial(entry.built, make=make)
        try:
            executable = build(mod, target, options, finish, assemble, steps)
        except Unassembled as error:
            raise MemaccessError(str(error)) from error
        entry.store()
    return exportable(executable, entry.cubin) if nvrtc.knows(arch) else executable


def executable_of(lowered: tvm.IRModule, target: Target, pipeline: str = PIPELINE, gpu: Any = None) -> Any:
    nvrtc.find_headers()
    with _assembled_for(gpu or target):  # TVM gives NVRTC the current target's architecture, or GPU 0's.
        return tvm.compile(lowered, target, relax_pipeline=None, tir_pipeline=pipeline)


def _assembled_for(target: Target) -> Target:
    """Cubins for sm_90a run on the same cards as sm_90's, and may have over 48 KB of static shared memory.

    Stock TVM assembles for sm_90a on those cards, and some of dlight's schedules rely on that.
    """
    is_hopper = target.attrs.get("arch") == "sm_90"
    return Target({**target.export(), "arch": "sm_90a"}) if is_hopper else target


@deep_recursion()
def build(
    mod: Any,
    target: Target,
    options: Options | None,
    finish: Callable[[tvm.IRModule], Built],
    assemble: Callable[[Built], object] | None = None,
    relax_steps: Callable[[tvm.IRModule, Target], tvm.IRModule] = automatic.finished,
) -> Built:
    """Schedules `mod` and returns `finish` of it. On failure, schedules again, testing each schedule alone.

    Args:
        assemble: Raises if the CUDA of what `finish` returns cannot be assembled. Without it none is.
        relax_steps: What a scheduled Relax module goes through before `finish`.
    """
    name_frozen_modules()
    if not arch_of(target).is_cuda:
        return finish(as_stock(mod, target, options))
    mod, arch = as_module(mod, options), str(_assembled_for(target).attrs.get("arch"))
    mod = automatic.fused(mod, target) if is_relax(mod) else automatic.protected(mod)
    first = automatic.scheduled(mod, target)

    assembles = assemble is not None and nvrtc.knows(arch)

    def finished(scheduled: tvm.IRModule) -> Built:
        built = finish(relax_steps(scheduled, target) if is_relax(scheduled) else scheduled)
        if assemble and assembles:
            assemble(built)
        return built

    def trial(func: tirx.PrimFunc) -> None:
        alone = tvm.IRModule({"main": func.with_attr("global_symbol", "main")}, attrs=mod.attrs)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MemaccessWarning)
            cuda = cuda_of_lowered(lower(bound(alone, target)).mod)
        if assembles and cuda:
            Entry(arch).cubin(cuda)

    if not any(SCHEDULE in func.attrs for _, func in prim_funcs(first)):
        return finished(first)
    try:
        return finished(first)
    except (MemaccessError, MemaccessWarning):
        raise
    except Exception:
        pass  # If no schedule is at fault, the second build raises the same.
    return finished(automatic.scheduled(mod, target, trial))


def as_stock(mod: Any, target: Target, options: Options | None = None) -> tvm.IRModule:
    """The module with the user's schedules, or else dlight's, as stock TVM would hand it to the lowering."""
    name_frozen_modules()
    mod = as_module(mod, options)
    if is_relax(mod) and not arch_of(target).is_cuda:
        with target:
            on_gpu = "gpu" in target.keys
            return (relax.get_default_pipeline(target) if on_gpu else relax.get_pipeline("default"))(mod)
    if "gpu" not in target.keys:
        return mod
    mod = automatic.fused_as_stock(mod, target) if is_relax(mod) else automatic.protected(mod)
    mod = automatic.scheduled_as_stock(mod, target)
    return automatic.finished(mod, target) if is_relax(mod) else mod


def compile_baseline(mod: Any, target: Any, gpu: Target | None = None) -> Any:
    """The user's schedules without their hints, or else dlight's, lowered by stock TVM."""
    target = as_target(target)
    mod = as_stock(mod, target)
    for name, func in prim_funcs(mod):
        mod[name] = without_hints(func)
    return executable_of(mod, target, "default", gpu)


def tir_of(mod: Any, target: Target, options: Options | None) -> tvm.IRModule:
    """The functions that `compile` would first hand to the lowering, with their targets bound."""
    return build(mod, target, options, lambda lowered: bound(lowered, target))


def bound(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The module's PrimFuncs, each with its target as an attribute."""
    host = target.host or (target if target.kind.name == "llvm" else Target("llvm"))
    functions = {mod.get_global_var(name): func for name, func in prim_funcs(mod)}
    return tirx.transform.BindTarget(target.with_host(host))(tvm.IRModule(functions, attrs=mod.attrs))


def cuda_of_lowered(mod: tvm.IRModule) -> str:
    """The CUDA of what `lower` returned."""
    steps, finish = importlib.import_module("tvm.tirx.build"), tirx.get_tir_pipeline(PIPELINE)[2]
    sources = []
    for target, kernels in steps.split_host_device_mods(mod)[1].items():
        if arch_of(target).is_cuda:
            with target:
                sources.append(steps.codegen_build(finish()(kernels), target).inspect_source("cuda"))
    return "\n".join(sources)


def cuda_source(executable: Any) -> str:
    """The CUDA of all the kernels in what `compile` returned."""
    return "\n".join(module.inspect_source("cuda") for module in cuda_modules(executable.mod))
