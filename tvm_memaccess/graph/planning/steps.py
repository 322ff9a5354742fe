"""The planner's steps, on each dataflow block of a module whose operators are legalised."""

import functools
from collections import defaultdict
from collections.abc import Hashable

import tvm
from tvm import ir, relax
from tvm.target import Target

from ...compute.computation import HINTS, Computation
from ...core.arch import Feature, arch_of
from ...core.choices import Choice
from ...core.decisions import REFUSED
from ...core.options import module_options
from ...ir.build import mapped
from ...ir.nodes import bodies_of, nodes_in
from ..elements import is_ours
from ..updates import replaced_arguments
from .appends import with_appends
from .bundles import with_bundles
from .concatenations import with_parts_in_place
from .estimates import Estimates
from .layouts import with_channels_last
from .nodes import graphs_of
from .operators import Operator, read_operator
from .planner import Planner
from .scatters import with_scatters_joined
from .to_relax import Writer
from .views import with_views

_UNREMARKABLE = "two-sums", "in-place"  # the codes of refusals that are not reported


def planned(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The module with a PrimFunc for each group of operators that one rule should take."""
    estimates = Estimates(_blank(mod, target))
    writer = Writer(relax.BlockBuilder(mod))
    made: dict[Hashable, Operator] = {}
    refused: dict[str, dict[str, None]] = defaultdict(dict)
    operators = functools.cache(lambda var, inputs: read_operator(str(var.name_hint), mod[var], inputs))

    def plan(replaced: dict[ir.Expr, ir.Var], block: relax.DataflowBlock) -> relax.DataflowBlock:
        bindings = []
        for graph in graphs_of(block, operators):
            graph = with_views(graph, estimates)
            graph = with_views(with_channels_last(graph, estimates, made), estimates)
            graph = with_appends(with_parts_in_place(graph, estimates), mod, replaced)
            planner = Planner(graph, estimates, mod)
            groups = with_scatters_joined(planner.planned(), graph, writer.builder)
            bindings += writer.bindings(graph, with_bundles(groups, graph, estimates))
            for (producer, consumer), why in planner.refusals.items():
                if {producer, consumer} <= writer.names.keys() and why.code not in _UNREMARKABLE:
                    line = f"{why.code} it is not joined to {writer.names[producer]}: {why.message}"
                    refused[writer.names[consumer]][line] = None
        return relax.DataflowBlock(bindings)

    for name, func in mod.functions_items():
        if is_ours(func):
            each_block = functools.partial(plan, replaced_arguments(func))
            writer.builder.update_func(name, mapped(func, (relax.DataflowBlock, each_block)))
    result = _without_uncalled(writer.builder.get())
    return result.with_attr(REFUSED, {name: "\n".join(lines) for name, lines in refused.items()})


def _blank(mod: tvm.IRModule, target: Target) -> Computation:
    options = module_options(mod)
    arch = arch_of(target, options.device)
    hints = {str(name): int(size) for name, size in (mod.get_attr(HINTS) or {}).items()}
    may_cluster = arch.has(Feature.CLUSTERS) and options.barriers
    return Computation(
        formulas=[],
        views={},
        index="",
        arch=arch,
        choice=Choice(),
        may_alias=False,
        hints=hints,
        may_cluster=may_cluster,
        may_use_rings=may_cluster and options.pipelines,
        may_use_tf32=options.tf32,
    )


def _without_uncalled(mod: tvm.IRModule) -> tvm.IRModule:
    called = set(nodes_in(bodies_of(mod), ir.GlobalVar))
    for name, func in mod.functions_items():
        if name not in called and "global_symbol" not in func.attrs and not isinstance(func, relax.Function):
            del mod[name]
    return mod
