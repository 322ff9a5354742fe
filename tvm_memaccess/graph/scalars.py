"""Hides symbolic sizes that are no axis of a tensor, such as `b` and `s` in `b * s`, while kernels are fused.

A PrimFunc takes those as scalar arguments. TVM's FuseTIR may crash on them, and our fusion takes only
tensors. So for a while each is passed as a *carrier*: an unused tensor whose length is that size.
"""

import functools
from collections.abc import Callable
from typing import Any

import tvm
from tvm import ir, relax, tirx

from ..ir.nodes import bodies_of, calls_in, nodes_in
from .elements import may_fuse
from .signatures import with_signatures

_CARRIED = "uint8"


def without_scalars(mod: tvm.IRModule, fuse: Callable[[tvm.IRModule], tvm.IRModule]) -> tvm.IRModule:
    """`fuse(mod)`, for a module whose operators are legalised."""
    graphs = [func for func in mod.functions.values() if isinstance(func, relax.Function)]
    callees = set(nodes_in([call.op for call in nodes_in(bodies_of(mod), ir.Call)], ir.GlobalVar))
    if any(isinstance(mod[name], relax.Function) for name in callees):  # Their callers would need carriers.
        return fuse(mod)
    carriers: dict[ir.Var, ir.Var] = {}
    changed = {}
    given = set(nodes_in([[[param, param.ty] for param in func.params] for func in graphs], ir.Var))
    for name, calls in _calls_by_callee(mod).items():
        func = mod[name]
        if not may_fuse(func) or not (sizes := _hidden_sizes(func, len(calls[0].args[1].fields))):
            continue
        values: list[Any] = [_values_at(call, func).get(size) for call in calls for size in sizes]
        if all(value in given for value in values):
            for value in values:
                carriers.setdefault(value, relax.Var(value.name, relax.TensorType([value], _CARRIED)))
            arguments = functools.partial(_with_carriers, func, sizes, carriers)
            changed[name] = _taking_carriers(func, sizes, len(calls[0].args[1].fields)), arguments
    if not changed:
        return fuse(mod)
    own = set(carriers.values())

    def with_own(func: relax.Function) -> list[ir.Var]:
        return [*func.params, *dict.fromkeys(var for var in nodes_in(func.body, ir.Var) if var in own)]

    hidden = with_signatures(mod, changed, with_own)
    counts = {name.name_hint: len(func.params) for name, func in mod.functions_items() if func in graphs}
    return _restored(fuse(hidden), counts)


def _calls_by_callee(mod: tvm.IRModule) -> dict[ir.GlobalVar, list[ir.Call]]:
    found: dict[ir.GlobalVar, list[ir.Call]] = {}
    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            for call in calls_in(func.body, "relax.call_tir"):
                found.setdefault(call.args[0], []).append(call)
    return found


def _axes_of(params: list[ir.Var]) -> set[ir.Var]:
    return {n for param in params if tirx.is_buffer_var(param) for n in param.shape if isinstance(n, ir.Var)}


def _hidden_sizes(func: tirx.PrimFunc, inputs: int) -> list[ir.Var]:
    """The scalar parameters, and the sizes that only outputs have. Empty if a scalar is no size."""
    params = list(func.params)
    scalars = [param for param in params if not tirx.is_buffer_var(param)]
    if not all(ir.is_prim_expr(scalar) and scalar.ty.dtype == "int64" for scalar in scalars):
        return []
    of_outputs = nodes_in([param.shape for param in params[inputs:]], ir.Var)
    known = {*scalars, *_axes_of(params[:inputs])}
    return [*scalars, *dict.fromkeys(n for n in of_outputs if n not in known)]


def _values_at(call: ir.Call, func: tirx.PrimFunc) -> dict[ir.Var, ir.Expr]:
    """What the call gives for each scalar parameter, and for each axis of an output."""
    args = list(call.args[1].fields)
    values = dict(zip(func.params, args, strict=False))
    results = getattr(call.ty, "fields", [call.ty])
    for param, result in zip(list(func.params)[len(args) :], results, strict=True):
        values = dict(zip(param.shape, getattr(result.shape, "values", ()), strict=False)) | values
    return values


def _taking_carriers(func: tirx.PrimFunc, sizes: list[ir.Var], inputs: int) -> tirx.PrimFunc:
    params = list(func.params)
    carriers = [tirx.decl_buffer((size,), _CARRIED, f"{size.name}_carrier") for size in sizes]
    params = [*filter(tirx.is_buffer_var, params[:inputs]), *carriers, *params[inputs:]]
    return tirx.PrimFunc(params, func.body, func.ret_type, func.attrs)


def _with_carriers(
    func: tirx.PrimFunc, sizes: list[ir.Var], carriers: dict[ir.Var, ir.Var], call: ir.Call
) -> list[ir.Expr]:
    values = _values_at(call, func)
    tensors = [arg for arg in call.args[1].fields if not ir.is_prim_expr(arg)]
    return [*tensors, *(carriers[values[size]] for size in sizes)]


def _restored(mod: tvm.IRModule, counts: dict[str, int]) -> tvm.IRModule:
    """The module without carriers. `counts` has the number of each Relax function's own parameters."""
    carriers = {param for name, count in counts.items() for param in list(mod[name].params)[count:]}
    changed = {}
    for name, calls in _calls_by_callee(mod).items():
        places = [i for i, arg in enumerate(calls[0].args[1].fields) if arg in carriers]
        if not places:
            continue
        params: list[Any] = list(mod[name].params)
        known = _axes_of([param for i, param in enumerate(params) if i not in places])
        for i in places:
            size = params[i].shape[0]
            params[i] = None if size in known else size
            known.add(size)
        kept = [i for i, param in enumerate(params) if param is not None]
        func = tirx.PrimFunc([params[i] for i in kept], mod[name].body, mod[name].ret_type, mod[name].attrs)
        changed[name] = func, functools.partial(_with_sizes, kept, carriers)
    return with_signatures(mod, changed, lambda func: [x for x in func.params if x not in carriers])


def _with_sizes(kept: list[int], carriers: set[ir.Var], call: ir.Call) -> list[ir.Expr]:
    args = (arg for i, arg in enumerate(call.args[1].fields) if i in kept)
    return [arg.ty.shape.values[0] if arg in carriers else arg for arg in args]
