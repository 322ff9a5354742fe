"""Relax's operators beside NumPy's in float64, and rows that are constant, extreme, offset or hidden."""

import math

import ml_dtypes
import numpy as np
from tvm import relax
from tvm.relax import op

import tvm_memaccess as ma

from .compiled import TARGET
from .relax_graphs import graph

TOLERANCES = {"float64": 1e-8, "float32": 2e-3, "float16": 1e-2, "bfloat16": 4e-2}
SCALES = "usual", "offset", "large", "extreme", "subnormal"


def rows(rng, shape, dtype, scale="usual", axis=-1):
    """Along the axis, some rows are left as drawn, and each of the others is special in one way."""
    limits = ml_dtypes.finfo(dtype)
    x = rng.integers(-12, 13, shape) / 4
    if scale == "offset":
        x += 3000 if limits.bits > 16 else 30
    elif scale != "usual":
        x *= {"large": 100.0, "extreme": float(limits.max) / 4, "subnormal": float(limits.tiny) / 4}[scale]
    if scale == "extreme":
        x.flat[::7] = limits.min
    lined_up = np.moveaxis(x, axis, -1)
    for number, at in enumerate(np.ndindex(lined_up.shape[:-1])):
        row, some = lined_up[at], rng.random(shape[axis]) < 0.2
        kind = number % 12 if number < 24 else None
        if kind in (1, 2):
            row[:] = row[0] if kind == 1 else -np.inf
        elif kind in (4, 6, 8):
            row[some] = {4: -np.inf, 6: np.nan, 8: np.inf}[kind]
        elif kind in (9, 10):
            row[:] = np.nan if kind == 9 else np.inf
    return x.astype(dtype)


def _log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def _filled(x, axis, value):
    return op.full([x.ty.shape[axis]], relax.const(value, "float32"), x.ty.dtype.dtype)


def _affine(x, axis):
    return x, _filled(x, axis, 2), _filled(x, axis, 1)


def _windows(x, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, 3, -1)


def _order(x, axis, descending=False):
    """Stable, with NaN as the largest."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return np.lexsort([-np.where(np.isnan(x), np.inf, x), ~np.isnan(x)], axis)


def _top(x, axis):
    places = _order(x, axis, True).take(range(math.ceil(x.shape[axis] / 2)), axis)
    return np.take_along_axis(x, places, axis), places


def _median(x, axis):
    ordered = np.sort(x, axis)
    last = ordered.take(-1, axis)
    return np.where(np.isnan(last), last, ordered.take((x.shape[axis] - 1) // 2, axis))


def _flipped(x):
    return op.flip(x, 0)


def _edges(x):
    return op.astype(relax.const(np.array([-np.inf, -1, 0, 2, np.inf], "float32")), x.ty.dtype.dtype)


# By name, the operator and its reference. Each takes a tensor of three axes, and one of those.
# These only compare and choose, so they are exact for any values.
CHOICES = {
    "max": (op.max, np.max),
    "min": (op.min, np.min),
    "argmax": (op.argmax, np.argmax),
    "argmin": (op.argmin, np.argmin),
    "argmax of all": (lambda x, _: op.argmax(x), lambda x, _: np.argmax(x)),
    "maximum": (lambda x, _: op.maximum(x, _flipped(x)), lambda x, _: np.maximum(x, x[::-1])),
    "minimum": (lambda x, _: op.minimum(x, _flipped(x)), lambda x, _: np.minimum(x, x[::-1])),
    "relu": (lambda x, _: op.nn.relu(x), lambda x, _: np.maximum(x, 0)),
    "clip": (lambda x, _: op.clip(x, -1, 2), lambda x, _: np.clip(x, -1, 2)),
    "sign": (lambda x, _: op.sign(x), lambda x, _: np.sign(x)),
    "max_pool": (lambda x, _: op.nn.max_pool1d(x, 3, padding=1), lambda x, _: _windows(x, -np.inf).max(-1)),
    "sort": (op.sort, np.sort),
    "argsort": (lambda x, axis: op.argsort(x, axis, True), lambda x, axis: _order(x, axis, True)),
    "topk": (lambda x, axis: op.topk(x, math.ceil(int(x.ty.shape[axis]) / 2), axis), _top),
    "median": (lambda x, axis: relax.TupleGetItem(op.median(x, axis), 0), _median),
    "bucketize": (
        lambda x, _: op.bucketize(x, _edges(x)),
        lambda x, _: np.searchsorted([-np.inf, -1, 0, 2, np.inf], x),
    ),
}
SUMS = {
    "sum": (op.sum, np.sum),
    "mean": (op.mean, np.mean),
    "variance": (op.variance, np.var),
    "std": (op.std, np.std),
    "softmax": (op.nn.softmax, lambda x, axis: np.exp(_log_softmax(x, axis))),
    "log_softmax": (op.nn.log_softmax, _log_softmax),
    "avg_pool": (
        lambda x, _: op.nn.avg_pool1d(x, int(x.ty.shape[2])),
        lambda x, _: x.mean(2, keepdims=True),
    ),
    "adaptive_avg_pool": (
        lambda x, _: op.nn.adaptive_avg_pool1d(x, 1),
        lambda x, _: x.mean(2, keepdims=True),
    ),
    "layer_norm": (
        lambda x, _: op.nn.layer_norm(*_affine(x, 2), 2),
        lambda x, _: 2 * _standardised(x, 2) + 1,
    ),
    "rms_norm": (
        lambda x, _: op.nn.rms_norm(x, _filled(x, 2, 1)),
        lambda x, _: x / np.sqrt((x * x).mean(2, keepdims=True) + 1e-5),
    ),
    "instance_norm": (
        lambda x, _: op.nn.instance_norm(*_affine(x, 1), 1, [2]),
        lambda x, _: 2 * _standardised(x, 2) + 1,
    ),
    "group_norm": (
        lambda x, _: op.nn.group_norm(*_affine(x, 1), 2, 1, [2]),
        lambda x, _: 2 * _standardised(x.reshape(len(x), 2, -1), 2).reshape(x.shape) + 1,
    ),
    "batch_norm": (
        lambda x, _: relax.TupleGetItem(op.nn.batch_norm(*_affine(x, 1), *_affine(x, 1)[1:], 1), 0),
        lambda x, _: 2 * _standardised(x, (0, 2)) + 1,
    ),
    "log_add_exp": (lambda x, _: op.log_add_exp(x, _flipped(x)), lambda x, _: np.logaddexp(x, x[::-1])),
    "softplus": (lambda x, _: op.nn.softplus(x), lambda x, _: np.logaddexp(x, 0)),
    "floor_mod": (lambda x, _: op.floor_mod(x, _flipped(x)), lambda x, _: np.mod(x, x[::-1])),
    "selu": (
        lambda x, _: op.nn.selu(x),
        lambda x, _: (
            1.0507009873554805 * (np.maximum(x, 0) + np.minimum(1.6732632423543772 * np.expm1(x), 0))
        ),
    ),
}
OPERATORS = CHOICES | SUMS


def assert_right_at_the_edges(name, x, axis, target=TARGET, options=None, symbolic=()):
    """`ma.check` runs it, on a GPU if the test may use one."""
    ours, theirs = OPERATORS[name]
    mod = graph(lambda tensor: ours(tensor, axis), x, symbolic=symbolic)
    with np.errstate(all="ignore"):
        results = theirs(x.astype("float64"), axis)
        wanted = [
            np.asarray(y).astype(x.dtype if y.dtype.kind == "f" else y.dtype)
            for y in (results if type(results) is tuple else [results])
        ]
    tolerance = 0 if name in CHOICES else TOLERANCES[x.dtype.name]
    ma.check(mod, target, x, reference=lambda _: wanted, tolerance=tolerance, options=options)
