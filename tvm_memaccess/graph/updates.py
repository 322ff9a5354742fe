"""Finds the element-wise kernels that may store a function's result over the argument that it replaces."""

from collections import Counter

import tvm
from tvm import ir, relax

from ..ir.nodes import IN_PLACE, NOALIAS, in_place_pairs, name_of, nodes_in
from ..kernels.scatter import SCATTER
from .in_place import may_run_in_place

# An attribute of a Relax function that returns a tuple. For each result that is the new content of an
# argument, it has the position of the result and that of the parameter. Only launchers heed it.
UPDATES = "memaccess.updates"


def updates_of(func: relax.Function) -> dict[int, ir.Var]:
    """By the result's position, the parameter that it replaces."""
    return {int(result): func.params[int(param)] for result, param in func.attrs.get(UPDATES, ())}


def replaced_arguments(func: relax.Function) -> dict[ir.Expr, ir.Var]:
    """By its new content, each argument that is replaced, and that the function uses just once."""
    if UPDATES not in func.attrs:
        return {}
    made_by = {binding.var: binding.value for binding in nodes_in(func.body, relax.VarBinding)}
    results = _source(func.body.body, made_by).fields
    uses = Counter(var for value in made_by.values() for var in set(nodes_in(value, ir.Var)))
    return {results[position]: param for position, param in updates_of(func).items() if uses[param] == 1}


def with_updates_in_place(mod: tvm.IRModule) -> tvm.IRModule:
    """Marks each kernel of a fused module that may update an argument in place. It loses `tirx.noalias`."""
    mod = mod.clone()
    for graph in [func for func in mod.functions.values() if UPDATES in func.attrs]:
        made_by = {binding.var: binding.value for binding in nodes_in(graph.body, relax.VarBinding)}
        results = _source(graph.body.body, made_by).fields
        for position, param in updates_of(graph).items():
            call = _source(results[position], made_by)
            number = 0
            if isinstance(call, relax.TupleGetItem):
                number = call.index
                call = _source(call.tuple_value, made_by)
            if name_of(call) != "relax.call_tir" or SCATTER in (func := mod[call.args[0]]).attrs:
                continue
            args = list(call.args[1].fields)
            places = [i for i, arg in enumerate(args) if arg.same_as(param)]
            output = len(args) + number
            if len(places) == 1 and may_run_in_place(func, func.params[places[0]], func.params[output]):
                pairs = sorted({*in_place_pairs(func), (places[0], output)})
                mod[call.args[0]] = func.without_attr(NOALIAS).with_attr(IN_PLACE, pairs)
    return mod


def _source(value: ir.Expr, made_by: dict[ir.Var, ir.Expr]) -> ir.Expr:
    while value in made_by:
        value = made_by[value]
    return value
