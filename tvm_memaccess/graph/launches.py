"""Chooses the functions of a Relax module whose kernels are launched dependently, and finds their weights."""

from collections import defaultdict

import tvm
from tvm import ir, relax

from ..core.arch import Feature, arch_of
from ..core.decisions import DEPENDENT
from ..core.options import options_of
from ..ir.nodes import calls_in, nodes_in, prim_funcs


def with_dependent_launches(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """Marks the functions that may be, if the module has several calls. It must still have call_tir."""
    weights: dict[str, list[set[int]]] = defaultdict(list)
    for func in (func for func in mod.functions.values() if isinstance(func, relax.Function)):
        given = set(func.params)
        for binding in nodes_in(func.body, relax.VarBinding):
            source = getattr(binding.value, "tuple_value", binding.value)
            if isinstance(source, ir.Var) and source in given:
                given.add(binding.var)
        for call in calls_in(func.body, "relax.call_tir", "relax.call_tir_inplace"):
            args = enumerate(getattr(call.args[1], "fields", ()))
            weights[call.args[0].name_hint].append(
                {i for i, x in args if isinstance(x, ir.GenericConst) or x in given}
            )
    if sum(map(len, weights.values())) < 2:
        return mod
    mod = mod.clone()
    for name, func in prim_funcs(mod):
        options = options_of(func, mod)
        arch = arch_of(func.attrs.get("target") or target)
        if options.dependent_launch and not options.safe and arch.has(Feature.CLUSTERS):
            mod[name] = func.with_attr(DEPENDENT, sorted(set.intersection(*weights.get(name, [set()]))))
    return mod
