"""Has Relax's sorts, selections and searches compare integers in place of floats, so NaN has a place too.

NaN counts as the largest value, and equal values keep their order.
"""

import math

import tvm
from tvm import ir, relax, te, tirx

from ..ir.arithmetic import is_nan, order_key
from .elements import shape_of
from .legalizations import Legalizer, with_legalizers

R = relax.op


def with_keyed_sorts(mod: tvm.IRModule) -> tvm.IRModule:
    return with_legalizers(mod, _LEGALIZERS)


def _is_float(tensor: ir.Expr) -> bool:
    return "float" in str(tensor.ty.dtype.dtype)


def _keys(builder: relax.BlockBuilder, tensor: ir.Expr, descending: bool = False) -> ir.Expr:
    def keys(x: te.Tensor) -> te.Tensor:
        def key(*at: ir.Var) -> ir.Expr:
            ascending = order_key(x[at].asobject())
            return ~ascending if descending else ascending

        return te.compute(x.shape, key, "keys")

    return builder.emit_te(keys, tensor)


def _argsort(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    if not _is_float(data := call.args[0]):
        return call
    keys = _keys(builder, data, bool(call.attrs.descending))
    return R.argsort(keys, call.attrs.axis, dtype=call.attrs.dtype)


def _sort(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    if not _is_float(data := call.args[0]):
        return call
    axis = call.attrs.axis % data.ty.ndim
    return R.gather_elements(data, R.argsort(_keys(builder, data, bool(call.attrs.descending)), axis), axis)


def _top_k(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    data, attrs = call.args[0], call.attrs
    if not _is_float(data):
        return call
    axis = attrs.axis % data.ty.ndim
    keys = _keys(builder, data, bool(attrs.largest))
    places = builder.emit(R.topk(keys, attrs.k, axis, "indices", largest=False, dtype="int64"))
    values, indices = R.gather_elements(data, places, axis), R.astype(places, attrs.dtype)
    return {"values": values, "indices": indices, "both": relax.Tuple([values, indices])}[str(attrs.ret_type)]


def _bucketize(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    if not all(map(_is_float, call.args)):
        return call
    is_wide = any(x.ty.dtype.dtype == "float64" for x in call.args)
    operands = (builder.emit(R.astype(x, "float64")) if is_wide else x for x in call.args)
    return ir.Call(call.op, [_keys(builder, x) for x in operands], call.attrs)


def _median(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The lower of two middle values, and NaN if there is one. TVM's own sorts on the CPU."""
    data = call.args[0]
    shape = shape_of(data) or []
    given = range(len(shape)) if call.attrs.axis is None else call.attrs.axis
    axes = sorted(int(a) % len(shape) for a in given)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    sizes = [math.prod((shape[a] for a in group), start=tirx.const(1, "int64")) for group in (kept, axes)]
    rows = builder.emit(R.reshape(R.permute_dims(data, [*kept, *axes]), sizes))
    order = builder.emit(R.argsort(_keys(builder, rows), 1, dtype="int64"))

    def middle(x: te.Tensor, order: te.Tensor) -> te.Tensor:
        def place(row: ir.Var, _: ir.Var) -> ir.Expr:
            last = order[row, x.shape[1] - 1]
            usual = order[row, (x.shape[1] - 1) // 2]
            if "float" not in str(x.dtype):
                return usual
            return tirx.Select(is_nan(x[row, last].asobject()), last, usual)

        return te.compute([x.shape[0], tirx.const(1, "int64")], place, "middle")

    places = builder.emit_te(middle, rows, order)
    values = R.gather_elements(rows, places, 1)
    if isinstance(call.ty, relax.TensorType):
        return R.reshape(values, call.ty.shape)
    return relax.Tuple([R.reshape(x, call.ty.fields[0].shape) for x in (values, places)])


_LEGALIZERS: dict[str, Legalizer] = {
    "relax.argsort": _argsort,
    "relax.sort": _sort,
    "relax.topk": _top_k,
    "relax.bucketize": _bucketize,
    "relax.median": _median,
}
