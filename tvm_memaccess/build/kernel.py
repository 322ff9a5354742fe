"""Schedules, lowers and assembles one *unit*: a PrimFunc, or a few that call each other."""

import contextlib
import dataclasses
from dataclasses import dataclass, field

import tvm
from tvm import tirx
from tvm.target import Target
from tvm.tirx.build import codegen_build, split_host_device_mods

from ..core.arch import arch_of
from ..core.decisions import SCHEDULE, Decision
from ..core.errors import MemaccessError, holding_warnings
from ..core.recursion import deep_recursion
from ..graph import automatic
from ..graph.schedules import Unassembled
from ..graph.workspaces import with_workspace_parameters
from ..ir.nodes import prim_funcs
from ..passes.codegen.arguments import without_type_checks
from ..passes.codegen.instructions import choose_instructions
from ..passes.lowering import finished_kernels, is_on_host, lower
from . import keys, toolchain
from .cache import Cache
from .environment import assembling_through, has_postprocessor


@dataclass(frozen=True)
class Goal:
    """How far a unit is built.

    Attributes:
        target: What unscheduled loops are scheduled for. None if the functions are scheduled and bound.
        arch: The architecture to assemble for, if any.
        in_relax: Whether the functions come from a Relax module.
        is_simulated: Stop at the form that the simulator runs.
        keeps_split: Keep `Built.split`, as a simulated build does anyway.
        checks_types: Keep the checks of arguments' types and shapes. They take most of LLVM's time, and a
            launcher, which makes the arguments itself, cannot fail them.
    """

    target: Target | None = None
    arch: str | None = None
    in_relax: bool = False
    is_simulated: bool = False
    keeps_split: bool = False
    checks_types: bool = True


@dataclass(frozen=True)
class Built:
    """What a unit is built into.

    Attributes:
        scheduled: Its functions as the lowering got them, but without targets. If it is assembled, only
            their parameters and attributes are kept.
        lowered: Its host functions and kernels, as a TIR pipeline returns them.
        split: Those just after they were split apart, if the goal asks for them.
        expected: For a decision, how the PTX that it should leave starts.
        kernels: The kernels once TVM has finished them, ready for its code generator.
    """

    scheduled: tvm.IRModule
    lowered: tvm.IRModule
    split: tvm.IRModule | None
    decisions: list[Decision]
    expected: dict[Decision, str]
    kernels: tvm.IRModule | None = None
    cubin: bytes | None = None
    warnings: list[str] = field(default_factory=list)


def cached(key: str, goal: Goal, cache: Cache) -> Built | None:
    """The entry, finished anew: the user may since have registered other lowerings of intrinsics."""
    with contextlib.suppress(Exception):
        if (built := cache.read(key)) and goal.arch:
            built = dataclasses.replace(built, kernels=finished_kernels(built.lowered))
            return _assembled(built, goal.arch, cache)
        return built
    return None


@deep_recursion()
def build_kernel(unit: tvm.IRModule, goal: Goal, cache: Cache | None, key: str | None) -> Built:
    """A build that warned is not kept, since what made a pass or a rule fail may not last."""
    with holding_warnings() as warnings:
        built = _with_a_schedule(unit, goal, cache) if goal.target else _lowered(unit, goal, cache)
    if cache and key and not warnings:
        cache.write(key, dataclasses.replace(built, kernels=None, cubin=None))
    return dataclasses.replace(built, warnings=warnings)


def _with_a_schedule(unit: tvm.IRModule, goal: Goal, cache: Cache | None) -> Built:
    """If the first schedule fails at any later step, each is tested before it is chosen."""

    def trial(func: tirx.PrimFunc) -> None:
        alone = tvm.IRModule({"main": func.with_attr("global_symbol", "main")}, attrs=unit.attrs)
        with holding_warnings():
            _lowered(alone, goal, cache)

    first = automatic.scheduled(unit, goal.target, goal.in_relax)
    try:
        return _lowered(with_workspace_parameters(first), goal, cache)
    except Exception as error:
        if isinstance(error, MemaccessError) or not any(SCHEDULE in f.attrs for _, f in prim_funcs(first)):
            raise
    second = automatic.scheduled(unit, goal.target, goal.in_relax, trial)
    return _lowered(with_workspace_parameters(second), goal, cache)


def _lowered(scheduled: tvm.IRModule, goal: Goal, cache: Cache | None) -> Built:
    functions = bound(scheduled, goal.target) if goal.target else scheduled
    mod, split, kernels, decisions, expected = lower(
        functions, choose_instructions if goal.is_simulated else None
    )
    if not goal.checks_types:
        for name, func in prim_funcs(mod):
            mod[name] = without_type_checks(func) if is_on_host(func) else func
    if goal.arch:
        empty = {name: func.with_body(tirx.Evaluate(0)) for name, func in prim_funcs(scheduled)}
        scheduled = tvm.IRModule(empty, attrs=scheduled.attrs)
    keeps_split = goal.keeps_split or goal.is_simulated
    built = Built(scheduled, mod, split if keeps_split else None, decisions, expected, kernels)
    if goal.arch:
        return _assembled(built, goal.arch, cache)
    if goal.target and not goal.is_simulated and not has_postprocessor():
        cuda_of(kernels)  # The code generator rejects some schedules.
    return built


def _assembled(built: Built, arch: str, cache: Cache | None) -> Built:
    cuda = cuda_of(built.kernels)
    return dataclasses.replace(built, cubin=cubin_of(cuda, arch, cache)) if cuda else built


def cubin_of(cuda: str, arch: str, cache: Cache | None) -> bytes:
    key = keys.of_cubin(cuda, arch)
    if cache and (cubin := cache.read(key)):
        return cubin
    try:
        cubin = toolchain.to_cubin(cuda, arch)
    except MemaccessError as error:
        raise Unassembled(str(error)) from error
    if cache:
        cache.write(key, cubin)
    return cubin


def cuda_of(kernels: tvm.IRModule) -> str:
    """The CUDA of finished kernels. With a GPU, TVM would also assemble it."""
    sources = []
    with assembling_through(lambda _: b""):
        for target, each in split_host_device_mods(kernels)[1].items():
            if arch_of(target).is_cuda:
                with target:
                    sources.append(codegen_build(each, target).inspect_source("cuda"))
    return "\n".join(sources)


def bound(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The module's PrimFuncs, each with its target as an attribute."""
    functions = {mod.get_global_var(name): func for name, func in prim_funcs(mod)}
    host = target.host or (target if target.kind.name == "llvm" else Target("llvm"))
    return tirx.transform.BindTarget(target.with_host(host))(tvm.IRModule(functions, attrs=mod.attrs))
