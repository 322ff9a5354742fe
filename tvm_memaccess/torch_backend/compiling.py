"""Compiles one graph of ATen's operators, as AOTAutograd gives it."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import tvm
from torch import fx
from tvm import relax

from ..compute.computation import HINTS, TF32
from ..core.arch import cuda_target
from ..core.options import Options
from ..runtime import launchers
from . import devices
from .assembly import assembled
from .calls import Call
from .function import Function, finished
from .history import CompiledPart
from .partition import Segment, steps_of
from .preparing import prepare
from .replay import Replay
from .segments import Interface, write_segment
from .triage import Triage

Boxed = Callable[[list[Any]], Any]  # takes the list of a graph's arguments

_ONE_BUILD = threading.RLock()  # Dynamo's own lock does not cover backward graphs.


@dataclass(frozen=True)
class Settings:
    """`tf32` has the kinds of operator that PyTorch's flags allow it in, or None if an option decides."""

    options: Options
    is_simulated: bool
    replays: bool
    tf32: tuple[str, ...] | None


def compile_graph(
    module: fx.GraphModule,
    settings: Settings,
    built: CompiledPart,
    fixed: Collection[int],
    are_inputs_guarded: bool,
) -> Boxed:
    """Changes the graph, but not its meaning, and adds what it did to `built`.

    Args:
        fixed: The positions of the arguments that keep their addresses from call to call.
        are_inputs_guarded: Dynamo checks that the arguments have the strides that were traced.
    """
    with _ONE_BUILD:
        device = devices.device_of(module.graph, settings.is_simulated)
        prepare(module)
        _compile_branches(module, settings, built)
        triage = Triage(module.graph, device)
        steps = steps_of(module.graph, triage)
        mod, interfaces = _relax_module([step for step in steps if isinstance(step, Segment)], triage)
        library = _library(mod, device, settings) if interfaces else None
    placeholders = module.graph.find_nodes(op="placeholder")
    weights = {placeholders[i] for i in fixed if i < len(placeholders)}

    def new_call(interface: Interface, checked: list[int], eager: Callable[..., Any]) -> Callable[..., Any]:
        assert library
        args = interface, library.launcher(interface.name), device, checked, eager
        if settings.replays and not settings.is_simulated:
            staying = [
                i for i, node in enumerate(interface.inputs) if node in weights or node.op == "get_attr"
            ]
            return Replay(*args, fixed=staying).segment
        return Call(*args).segment

    run = assembled(module, triage, steps, interfaces, new_call, are_inputs_guarded)
    built.segments += len(interfaces)
    built.kernels += library.kernels if library else []
    built.fallbacks += triage.fallbacks
    return run


def _relax_module(segments: list[Segment], triage: Triage) -> tuple[tvm.IRModule, dict[Segment, Interface]]:
    builder = relax.BlockBuilder()
    interfaces = {}
    hints: dict[str, int] = {}
    homes: dict[fx.Node, fx.Node] = {}
    for number, segment in enumerate(segments):
        function = Function(builder, f"segment_{number}", has_fallback=True)
        interfaces[segment] = write_segment(segment, triage, homes, function)
        homes |= {node: argument for argument, node in segment.updates.items()}
        hints |= function.sizes.hints
    return finished(builder).with_attr(HINTS, hints), interfaces


def _library(mod: tvm.IRModule, device: torch.device, settings: Settings) -> launchers.Library:
    if settings.is_simulated:
        return launchers.for_the_simulator(mod, cuda_target(devices.SIMULATED), settings.options)
    if settings.tf32:
        mod = mod.with_attr(TF32, list(settings.tf32))
    target, card = devices.card_of(device)
    with torch.cuda.device(device):
        return launchers.for_a_gpu(
            mod, target, replace(settings.options, device=settings.options.device or card)
        )


def _compile_branches(module: fx.GraphModule, settings: Settings, built: CompiledPart) -> None:
    """Each branch of a `torch.cond` is a graph of its own, between which Python chooses."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        test, *branches, operands = node.args
        graphs = (getattr(module, branch.target) for branch in branches)
        then, otherwise = (compile_graph(graph, settings, built, (), False) for graph in graphs)
        node.target, node.args = _choosing(then, otherwise), (test, operands)


def _choosing(then: Boxed, otherwise: Boxed) -> Callable[..., Any]:
    def cond(test: Any, operands: Any) -> Any:
        return (then if test else otherwise)(list(operands))

    return cond
