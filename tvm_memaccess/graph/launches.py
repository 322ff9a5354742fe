"""Chooses the functions of a Relax module whose kernels are launched dependently, and finds their weights.

Only the kernel just before a dependent launch can still be running. If that is one of ours, whose results are
new tensors, then nothing in flight writes the function's constants and parameters. Those are *settled*.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import tvm
from tvm import ir, relax, tirx

from ..core.arch import Feature, arch_of
from ..core.decisions import DEPENDENT, SETTLED
from ..core.options import options_of
from ..ir.nodes import constant, name_of, nodes_in, prim_funcs
from .updates import updates_of

_CALLS = "relax.call_tir", "relax.call_tir_inplace"


def with_dependent_launches(
    mod: tvm.IRModule, target: tvm.target.Target, is_ours: Callable[[tirx.PrimFunc], bool]
) -> tvm.IRModule:
    """Marks the functions that may be, if the module has several calls. It must still have call_tir.

    `is_ours` says whether we will schedule a function. Reshapes must have become views.
    """
    weights: dict[str, list[set[int]]] = defaultdict(list)
    settled: dict[str, list[set[int]]] = defaultdict(list)
    for func in (func for func in mod.functions.values() if isinstance(func, relax.Function)):
        given, updated = _given(func), set(updates_of(func).values())
        for call, before in _calls(func):
            name, args = call.args[0].name_hint, list(getattr(call.args[1], "fields", ()))
            weights[name].append(
                {i for i, x in enumerate(args) if isinstance(x, ir.GenericConst) or x in given}
            )
            is_known = before is not None and _surely_launches(before) and is_ours(mod[before.args[0]])
            is_settled = is_known and name_of(call) == "relax.call_tir"
            settled[name].append({i for i in weights[name][-1] if is_settled and args[i] not in updated})
    if sum(map(len, weights.values())) < 2:
        return mod
    mod = mod.clone()
    for name, func in prim_funcs(mod):
        options = options_of(func, mod)
        arch = arch_of(func.attrs.get("target") or target)
        if options.dependent_launch and not options.safe and arch.has(Feature.CLUSTERS):
            found = {DEPENDENT: weights, SETTLED: settled}
            attrs = {key: sorted(set.intersection(*each.get(name, [set()]))) for key, each in found.items()}
            mod[name] = func.with_attr(attrs)
    return mod


def _given(func: relax.Function) -> set[ir.Var]:
    """Its parameters, and their items."""
    given = set(func.params)
    for binding in nodes_in(func.body, relax.VarBinding):
        source = getattr(binding.value, "tuple_value", binding.value)
        if isinstance(source, ir.Var) and source in given:
            given.add(binding.var)
    return given


def _calls(func: relax.Function) -> Iterator[tuple[ir.Call, ir.Call | None]]:
    """Each call of a PrimFunc, with the one just before it, if nothing else can have run between them."""
    for block in nodes_in(func.body, relax.BindingBlock):
        before = None
        for value in (binding.value for binding in block.bindings):
            if name_of(value) in _CALLS:
                yield value, before
                before = value
            elif not isinstance(value, ir.Var | relax.TupleGetItem) and name_of(value) != "relax.reshape":
                before = None


def _surely_launches(call: ir.Call) -> bool:
    """Whether it makes new tensors, and has elements to store."""
    shapes = (kind.shape.values for kind in getattr(call.ty, "fields", [call.ty]))
    return name_of(call) == "relax.call_tir" and any(all(map(constant, shape)) for shape in shapes)
