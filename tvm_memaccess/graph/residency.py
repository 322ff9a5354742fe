"""`ma.keep_in_l2`: gives the loads of weights L2 priorities that keep them cached between launches."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, relax, s_tir, tirx

from ..core.arch import arch_of, as_target
from ..core.errors import MemaccessError
from ..core.options import Options, as_module, options_of
from ..core.policy import KEEP, Policy
from ..core.records import with_root
from ..ir.build import mapped, with_root_block
from ..ir.nodes import bytes_of, calls_in, loads_in, name_of, prim_funcs, root_annotations
from ..ir.requests import HintRequest, annotation_for
from .automatic import fused, is_relax, protected

_BUDGET = 0.45  # of L2
_PASS_BY = Policy(l2="evict_first")
_CALLS = ("relax.call_tir", "relax.call_tir_inplace")


@dataclass
class _Weight:
    """A parameter to keep. `readers` has the function and the argument's position for each read of it."""

    name: str
    size: float
    readers: list[tuple[Any, int]]
    policy: Policy | None = None


def keep_in_l2(
    mod: Any,
    target: Any,
    weights: Iterable[str] | Mapping[str, Any],
    *,
    budget: int | None = None,
    options: Options | None = None,
) -> tvm.IRModule:
    """A copy of `mod` whose loads keep some of the weights in L2 from launch to launch.

    What is kept is the last to be evicted, and the rest of the weights the first. Those that are read most
    often are kept first, and the others share what is left of the budget. `ma.explain` shows the result.

    Args:
        weights: Names of parameters, of PrimFuncs or of Relax functions; "function.name" picks just one.
            In a mapping, each value says what to keep: a fraction (1 for all of it), a tuple (start, stop)
            of bytes, or None to leave it to the budget.
        budget: Bytes to keep in all. By default, 45% of the device's L2.
    """
    target = as_target(target)
    mod = as_module(mod, options)
    if isinstance(weights, str) or not isinstance(weights, Iterable):
        raise MemaccessError(f"keep_in_l2: weights must be a list of names or a mapping, and is {weights!r}.")
    if budget is not None and (type(budget) is not int or budget < 0):
        raise MemaccessError(f"keep_in_l2: budget must be a number of bytes, and is {budget!r}.")
    parts = dict(weights) if isinstance(weights, Mapping) else dict.fromkeys(weights)
    mod = fused(mod, target) if is_relax(mod) and arch_of(target).is_cuda else mod
    found = {}
    kept = 0.0
    for name, part in parts.items():
        for key, weight in _find(mod, name).items():
            found[key] = weight
            if part is not None:
                weight.policy, size = _asked(weight, part)
                kept += size
    if budget is not None and kept > budget:
        raise MemaccessError(
            f"keep_in_l2: the parts given take {kept:.0f} bytes, and the budget is {budget}. Keep less."
        )
    device = arch_of(target, options_of(tirx.PrimFunc([], tirx.Evaluate(0)), mod).device).device
    left = (_BUDGET * device.l2_bytes if budget is None else budget) - kept
    _share_out([weight for weight in found.values() if weight.policy is None], max(left, 0))
    return _hinted(mod, found)


def _asked(weight: _Weight, part: Any) -> tuple[Policy, float]:
    try:
        if not isinstance(part, tuple):
            return _fraction(1 if part is True else part), part * weight.size
        policy = Policy(l2="evict_last", span=part, rest="evict_first")
    except MemaccessError as error:
        raise MemaccessError(f"keep_in_l2: {weight.name}: {error}") from None
    if part[1] > weight.size:
        raise MemaccessError(
            f"keep_in_l2: {weight.name} has {weight.size} bytes, so {part} is not inside it."
        )
    return policy, part[1] - part[0]


def _fraction(share: Any) -> Policy:
    if share in (0, 1):
        return KEEP if share else _PASS_BY
    return Policy(l2="evict_last", fraction=share, rest="evict_first")


def _share_out(weights: list[_Weight], budget: float) -> None:
    """Spends the budget on the most read weights. Ties share it, so each kernel uses both L2 and DRAM."""
    for weight in weights:
        if math.isinf(weight.size):
            raise MemaccessError(
                f"keep_in_l2: the size of {weight.name} is symbolic, so no budget can be shared out. "
                f'Say what to keep, as in {{"{weight.name}": 0.5}}.'
            )
    for reads in sorted({len(weight.readers) for weight in weights}, reverse=True):
        equals = [weight for weight in weights if len(weight.readers) == reads]
        size = sum(weight.size for weight in equals)
        share = min(round(budget / max(size, 1), 4), 1)
        budget = max(budget - size, 0)
        for weight in equals:
            weight.policy = _fraction(share)


def _calls(func: Any) -> list[ir.Call]:
    return [call for call in calls_in(func.body, *_CALLS) if isinstance(call.args[1], relax.Tuple)]


def _find(mod: tvm.IRModule, name: Any) -> dict[tuple[Any, ir.Var], _Weight]:
    """The weights of that name, by function and parameter. In a Relax module, only Relax functions count."""
    found = {}
    known = []
    for var, func in mod.functions_items():
        params = func.params if isinstance(func, relax.Function) == is_relax(mod) else ()
        for position, param in enumerate(params):
            if is_relax(mod):
                calls = ((call.args[0], call.args[1].fields) for call in _calls(func))
                readers = [(f, i) for f, args in calls for i, arg in enumerate(args) if arg.same_as(param)]
            else:
                readers = [(var, position)]
            readers = [(f, i) for f, i in readers if _reads(mod[f], i)]
            if readers:
                known.append(param.name)
            if readers and name in (param.name, f"{var.name_hint}.{param.name}"):
                callee, i = readers[0]
                found[var, param] = _Weight(param.name, bytes_of(mod[callee].params[i]), readers)
    if not found:
        raise MemaccessError(
            f"keep_in_l2: no kernel reads a parameter named {name!r}. They read {sorted(set(known))}."
        )
    return found


def _reads(func: Any, position: int) -> bool:
    loads = loads_in(func.body) if isinstance(func, tirx.PrimFunc) else ()
    return any(load.source.same_as(func.params[position]) for load in loads)


def _with_hints(func: tirx.PrimFunc, policies: Mapping[int, Any]) -> tirx.PrimFunc:
    notes = dict(root_annotations(func))
    for position, policy in policies.items():
        name = func.params[position].name
        if [param.name for param in func.params].count(name) > 1:
            raise MemaccessError(f"keep_in_l2: a kernel has several buffers named {name}. Rename one.")
        notes.update([annotation_for(HintRequest(name, "load", None, policy), notes)])
    return with_root_block(with_root(func), annotations=notes)


def _hinted(mod: tvm.IRModule, weights: dict[tuple[Any, ir.Var], _Weight]) -> tvm.IRModule:
    """The module with the hints. Calls that share a kernel but need different policies get copies of it."""
    if not is_relax(mod):
        for name, func in prim_funcs(mod):
            policies = {w.readers[0][1]: w.policy for (f, _), w in weights.items() if f.name_hint == name}
            mod[name] = _with_hints(func, policies) if policies else func
        return mod
    by_param = {param: w.policy for (_, param), w in weights.items()}
    builder = relax.BlockBuilder(mod)

    def redirect(call: ir.Call) -> ir.Expr:
        if name_of(call) not in _CALLS:
            return call
        callee = mod[call.args[0]]
        args = getattr(call.args[1], "fields", ())
        read = ((i, arg) for i, arg in enumerate(args) if arg in by_param and _reads(callee, i))
        policies = {i: by_param[arg] for i, arg in read}
        if not policies:
            return call
        hinted = s_tir.renew_defs(_with_hints(callee, policies)).without_attr("global_symbol")
        copy = builder.add_func(hinted, call.args[0].name_hint)
        return ir.Call(call.op, [copy, *call.args[1:]], call.attrs, call.ty_args, ret_ty=call.ty)

    for var, func in mod.functions_items():
        if isinstance(func, relax.Function):
            builder.update_func(var, mapped(func, (ir.Call, redirect)))
    return protected(relax.transform.DeadCodeElimination()(builder.get()))
