"""Translates element-wise operators and reductions, with torch's promotion of types."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from tvm import relax, te, tirx

from .converting import CONVERTERS, R, as_tensor, by_tvm, cast, converts, emit, name_of, widened

_IN_FLOAT32 = "gelu.default", "silu.default", "sigmoid.default", "pow.Tensor_Scalar", "sum.dim_IntList"
_ACCUMULATING = "cumsum.default", "cumprod.default", "prod.default"
_COMPARISONS = {
    "eq": R.equal,
    "ne": R.not_equal,
    "lt": R.less,
    "le": R.less_equal,
    "gt": R.greater,
    "ge": R.greater_equal,
}


def promoted(node: Any, importer: Any) -> Any:
    """TVM's translation. It computes in the type of an argument, and torch in that of the result."""
    name, result = node.target.__name__, node.meta.get("val")
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not isinstance(result, torch.Tensor) or result.dtype == torch.bool:
        return by_tvm(node, importer)
    if not is_pointwise and name not in _IN_FLOAT32 + _ACCUMULATING:
        return by_tvm(node, importer)
    is_wide = name in _IN_FLOAT32 or any(isinstance(arg, float) for arg in node.args)
    dtype = widened(name_of(result.dtype)) if is_wide else name_of(result.dtype)
    tensors = (source for source in node.all_input_nodes if isinstance(source.meta.get("val"), torch.Tensor))
    return by_tvm(node, importer, {source: cast(importer.env[source], dtype) for source in tensors})


def _scan(node: Any, importer: Any) -> Any:
    """TVM's scans divide by the size of an empty tensor, and need an axis."""
    return promoted(node, importer) if node.meta["val"].numel() > 1 else importer.env[node.args[0]]


CONVERTERS |= dict.fromkeys(("cumsum.default", "cumprod.default"), _scan)


def _power(node: Any, importer: Any) -> Any:
    """A cube is a product, as in torch. TVM would print a warning for each, and GELU has one."""
    if node.args[1] != 3:
        return promoted(node, importer)
    x = cast(importer.env[node.args[0]], widened(name_of(node.meta["val"].dtype)))
    return emit(x * x * x)


CONVERTERS["pow.Tensor_Scalar"] = _power


def _arithmetic(operation: Callable[..., Any], *names: str) -> None:
    """TVM's importer promotes types unlike torch, and rounds a Python number to the tensor's type."""

    @converts(*names)
    def convert(dtype: str, a: Any, b: Any, alpha: float = 1) -> Any:
        has_number = alpha != 1 or isinstance(a, float) or isinstance(b, float)
        own = widened(dtype) if has_number or isinstance(b, int) else dtype
        a, b = as_tensor(a, own), as_tensor(b, own)
        if dtype == "bool":
            return {R.add: R.logical_or, R.multiply: R.logical_and}[operation](a, b)
        return operation(a, b if alpha == 1 else b * relax.const(alpha, own))


for _operation, _name in ((R.add, "add"), (R.subtract, "sub"), (R.multiply, "mul"), (R.divide, "div")):
    _arithmetic(_operation, f"{_name}.Tensor", f"{_name}.Scalar")


@converts("where.self")
def _where(dtype: str, test: Any, a: Any, b: Any) -> Any:
    return R.where(test, cast(a, dtype), cast(b, dtype))


@converts("scalar_tensor.default")
def _scalar(result: str, value: Any, **_: Any) -> Any:
    return R.full((), relax.const(value, result), result)


@converts("div.Tensor_mode", "div.Scalar_mode")
def _rounded_quotient(dtype: str, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    a, b = (as_tensor(x, widened(dtype)) for x in (a, b))
    if rounding_mode == "floor":
        return R.floor_divide(a, b)
    return R.trunc(a / b) if rounding_mode and "float" in dtype else a / b


def _compared(operation: Callable[..., Any], node: Any, importer: Any) -> Any:
    common = torch.result_type(*torch.fx.node.map_arg(node.args, lambda source: source.meta["val"]))
    sides = torch.fx.node.map_arg(node.args, importer.env.__getitem__)
    return emit(
        operation(*(as_tensor(x, "int8" if common == torch.bool else name_of(common)) for x in sides))
    )


for _name, _operation in _COMPARISONS.items():
    CONVERTERS |= dict.fromkeys(
        (f"{_name}.Scalar", f"{_name}.Tensor"), functools.partial(_compared, _operation)
    )


def _clamped(dtype: str, x: Any, min: Any = None, max: Any = None) -> Any:
    """By comparisons, which keep a NaN as torch does."""
    x = cast(x, dtype)
    for bound, is_past in ((min, R.less), (max, R.greater)):
        if bound is not None:
            x = emit(R.where(is_past(x, limit := as_tensor(bound, dtype)), limit, x))
    return x


converts("clamp.default", "clamp.Tensor")(_clamped)
converts("relu.default")(lambda dtype, x: _clamped(dtype, x, 0))
converts("hardtanh.default")(lambda dtype, x, min_val=-1, max_val=1: _clamped(dtype, x, min_val, max_val))


@converts("log1p.default")
def _log1p(dtype: str, x: Any) -> Any:
    def log1p(x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda *at: tirx.log1p(x(*at)))

    return relax.BlockBuilder.current().call_te(log1p, cast(x, widened(dtype)))


def _expm1(dtype: str, x: Any) -> Any:
    """Near 0 by its series, where `exp(x) - 1` would cancel."""
    x, number = cast(x, widened(dtype)), functools.partial(relax.const, dtype=widened(dtype))
    series = x
    for n in range(9 if dtype == "float64" else 5, 1, -1):
        series = x + x * series * number(1 / n)
    return R.where(R.abs(x) < number(0.1), series, R.exp(x) - number(1))


converts("expm1.default")(_expm1)


@converts("elu.default")
def _elu(dtype: str, x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    x, number = cast(x, widened(dtype)), functools.partial(relax.const, dtype=widened(dtype))
    below = (R.exp(x * number(input_scale)) - number(1)) * number(alpha * scale)
    return R.where(x > number(0), x * number(scale), below)


def _extremum(operation: Callable[..., Any], dtype: str, x: Any, dim: Any = (), keepdim: bool = False) -> Any:
    return operation(cast(x, "int8" if dtype == "bool" else dtype), list(dim) or None, keepdim)


converts("amax.default", "max.default")(functools.partial(_extremum, R.max))
converts("amin.default", "min.default")(functools.partial(_extremum, R.min))


@converts("any.default", "any.dim", "any.dims")
def _any(_: str, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    x = cast(x, "bool")
    return (
        x if dim == [] else _extremum(R.max, "bool", x, [dim] if isinstance(dim, int) else dim or (), keepdim)
    )


@converts("min.dim")
def _least_and_index(_: str, x: Any, dim: int, keepdim: bool = False) -> Any:
    pair = emit(R.topk(x, 1, dim, largest=False, dtype="int64"))
    return [emit(pair[i] if keepdim else R.squeeze(pair[i], [dim])) for i in (0, 1)]
