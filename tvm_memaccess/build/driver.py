"""`ma.compile`, as a list of steps: fuse Relax's operators, build each function, and link them."""

from dataclasses import replace
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from ..core.arch import arch_of, as_target
from ..core.errors import holding_warnings, warn
from ..core.options import Options, as_module
from ..core.recursion import deep_recursion
from ..graph import automatic
from ..graph.automatic import is_relax
from ..graph.names import with_plain_names
from ..graph.workspaces import with_workspace_arguments
from ..ir.nodes import prim_funcs
from ..passes.lowering import PIPELINE
from . import keys, nvrtc
from .cache import Cache
from .environment import has_own_assembler, has_postprocessor, name_frozen_modules
from .exporting import modules_of
from .kernel import Built, Goal, bound
from .linking import joined, linked
from .progress import showing_progress
from .stock import as_stock, assembled_for
from .units import build_functions


def compile(mod: Any, target: Any, *, options: Options | None = None) -> Any:
    """Compile TIR or Relax as `tvm.compile` does, through the memaccess pipeline.

    Loops with no thread bindings are scheduled first: by `ma.rules()`, or else by dlight, or else plainly.
    A schedule that fails at any step up to the assembler gives way to the next. Your own schedules stay.
    Returns what `tvm.compile` returns, and leaves `mod` as it was.
    """
    return compile_for(mod, as_target(target), options)


def compile_for(mod: Any, target: Target, options: Options | None, gpu: Target | None = None) -> Any:
    """`compile`, with the code assembled for `gpu` if that is given."""
    if not arch_of(target).is_cuda:
        return tvm.compile(as_stock(mod, target, options), target, relax_pipeline=None, tir_pipeline=PIPELINE)
    gpu = assembled_for(gpu or target)
    mod, builts = build_for_the_machine(mod, Goal(target, assemblable(gpu)), options)
    return linked(mod, builts, target, gpu)


def assemblable(gpu: Target) -> str | None:
    """The architecture to assemble each unit for. None if NVRTC lacks it, or the user has a hook."""
    arch = str(gpu.attrs.get("arch"))
    return arch if nvrtc.knows(arch) and not has_own_assembler() and not has_postprocessor() else None


@deep_recursion()
def build(mod: Any, goal: Goal, options: Options | None = None) -> tuple[tvm.IRModule, list[Built]]:
    """The scheduled module, whose Relax functions allocate what they pass, and its built PrimFuncs."""
    name_frozen_modules()
    mod = as_module(mod, options)
    if not is_relax(mod):
        builts = build_functions(automatic.with_records(mod, goal.target), goal)
        return joined([built.scheduled for built in builts], like=mod), builts
    mod = _fused(mod, goal.target)
    mod = automatic.with_records(mod, goal.target)
    mod = with_plain_names(mod)
    builts = build_functions(relax.transform.AttachGlobalSymbol()(mod), replace(goal, in_relax=True))
    return with_workspace_arguments(mod, joined(built.scheduled for built in builts)), builts


def build_for_the_machine(mod: Any, goal: Goal, options: Options | None) -> tuple[tvm.IRModule, list[Built]]:
    """Like `build`, with Relax lowered for its virtual machine. That adds functions that compute sizes."""
    mod, builts = build(mod, goal, options)
    if not is_relax(mod):
        return mod, builts
    mod = automatic.for_the_machine(mod, goal.target)
    known = {name for built in builts for name, _ in prim_funcs(built.scheduled)}
    added = tvm.IRModule({name: func for name, func in prim_funcs(mod) if name not in known})
    return mod, builts + build_functions(bound(added, goal.target), replace(goal, target=None))


def _fused(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The Relax module with a call for each kernel, from the cache if it is there."""
    cache = None if keys.is_watched() else Cache.configured()
    key = cache and keys.of_graph(mod, target)
    if cache and key and (fused := cache.read(key)) is not None:
        return fused
    with showing_progress("fusing operators"), holding_warnings() as warnings:
        fused = automatic.with_kernel_calls(mod, target)
    for message in warnings:
        warn(message)
    if cache and key and not warnings:
        cache.write(key, fused)
    return fused


def cuda_source(executable: Any) -> str:
    """The CUDA of all the kernels in what `compile` returned."""
    return "".join(module.inspect_source("cuda") for module in modules_of(executable.mod, "cuda"))
