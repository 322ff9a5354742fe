"""Chooses the functions of a Relax module whose kernels are launched dependently, and finds their weights.

A called function's first kernel waits before it lets the next one start. So only the function just before a
dependent launch can still be running, and any kernels of a KV cache since. If that is one of ours, nothing in
flight writes the constants, nor the parameters that it does not update. Those are *settled*.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import tvm
from tvm import ir, relax, tirx

from ..core.arch import Feature, arch_of
from ..core.decisions import DEPENDENT, SETTLED, UNCALLED
from ..core.options import options_of
from ..ir.nodes import constant, name_of, nodes_in, prim_funcs
from .updates import updates_of

_CALLS = "relax.call_tir", "relax.call_tir_inplace"
# These write only their results and the cache, whose arrays Relax never sees.
_ATTENTIONS = {
    f"vm.builtin.attention_kv_cache_{name}"
    for name in ("attention_with_fused_qkv", "attention_with_shared_kv", "self_attention", "cross_attention")
}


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
            is_settled = is_known and all(updated.issuperset(_overwritten(each)) for each in (before, call))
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
            mod[name] = func.with_attr(attrs if name in weights else attrs | {UNCALLED: True})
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
    """Each call of a PrimFunc, with the one just before it, if only a KV cache can have run between them."""
    for block in nodes_in(func.body, relax.BindingBlock):
        before = None
        for value in (binding.value for binding in block.bindings):
            if name_of(value) in _CALLS:
                yield value, before
                before = value
            elif not _is_harmless(value):
                before = None


def _is_harmless(value: ir.Expr) -> bool:
    if name_of(value) == "relax.call_dps_packed":
        return getattr(value.args[0], "global_symbol", None) in _ATTENTIONS
    return isinstance(value, ir.Var | relax.TupleGetItem) or name_of(value) == "relax.reshape"


def _overwritten(call: ir.Call) -> list[ir.Expr]:
    places = call.attrs.inplace_indices if name_of(call) == "relax.call_tir_inplace" else ()
    return [call.args[1].fields[int(i)] for i in places if int(i) >= 0]


def _surely_launches(call: ir.Call) -> bool:
    """Whether it has elements to store."""
    kinds = getattr(call.ty, "fields", [call.ty])
    return any(all(map(constant, kind.shape.values)) for kind in kinds)
