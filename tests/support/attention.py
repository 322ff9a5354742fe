"""Attention as one Relax operator, with its inputs and its result in float64."""

import ml_dtypes
import numpy as np
from tvm import relax, tirx

from .hopper import draws, graph_of

R, F16, F32 = relax.op, "float16", "float32"


def attended(q, k, v, added=0.0, scale=None, low=-np.inf, high=np.inf):
    """Over [batch, head, token, column], in float64."""
    q, k, v = (x.astype("f8").repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale) + added
    distance = np.arange(k.shape[2]) - np.arange(q.shape[2])[:, None]
    scores = np.where((low <= distance) & (distance <= high), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v


def whole(
    queries,
    keys,
    width,
    heads=(2, 2),
    dtype=F16,
    value_width=None,
    bias=None,
    scale=None,
    mask=None,
    window=None,
    sequences=1,
):
    shapes = (queries, heads[0], width), (keys, heads[1], width), (keys, heads[1], value_width or width)
    arrays = draws(dtype, *((sequences, *shape) for shape in shapes), *[bias] * bool(bias))
    high = {None: np.inf, "TopLeft": 0, "BottomRight": abs(keys - queries)}[mask]
    added = arrays[3].astype("f8") if bias else 0
    wanted = attended(
        *(x.swapaxes(1, 2) for x in arrays[:3]), added, scale, high - window + 1 if window else -np.inf, high
    )
    scale = None if scale is None else tirx.FloatImm(F32, scale)
    return (
        (lambda *xs: R.nn.attention(*xs, scale=scale, causal_mask=mask, window_size=window)),
        arrays,
        wanted.swapaxes(1, 2),
    )


# By name, which keys are kept. A function is of the query's and the key's positions, and a word is data.
MASKS = {
    "causal": lambda xp, i, j, far: xp.less_equal(j, i),
    "causal from the end": lambda xp, i, j, far: xp.less_equal(j, xp.add(i, far)),
    "before the diagonal": lambda xp, i, j, far: xp.less(j, i),
    "after": lambda xp, i, j, far: xp.greater_equal(j, i),
    "left padding": "left",
    "right padding": "right",
    "scattered": "scattered",
}
FILLS = "infinity", "least", -1e9, -1e4
WAYS = "chosen", "added", "given"  # by `where` on the scores, as a sum with `where`, or as a tensor of floats


def masked_twice(masks, queries, keys, width, dtype, seed=0, kind=F32):
    """Attention that is spelled out, with scores of type `kind` under each (mask, fill, way), and what it gives.

    The reference adds the masks in that type too, since a large fill swallows a score, and two overflow.
    """
    rng, sequences, heads = np.random.default_rng(seed), 3, 2
    arrays = draws(dtype, *((sequences, heads, n, width) for n in (queries, keys, keys)))
    # Scores are then exact, so rounding them beside a large fill gives the same in any order of sums.
    arrays[:2] = (x.astype(F32).round().astype(dtype) for x in arrays[:2])
    scale, i, j = 1 / 32, np.arange(queries)[:, None], np.arange(keys)
    scores = (arrays[0].astype(F32) @ arrays[1].astype(F32).swapaxes(2, 3)) * np.float32(scale)
    scores, number = scores.astype(kind), np.dtype(kind).type
    steps = []
    for name, fill, way in masks:
        least = float(ml_dtypes.finfo(kind).min)
        fill = number(-np.inf if fill == "infinity" else least if fill == "least" else max(fill, least))
        if callable(test := MASKS[name]):
            kept = test(np, i, j, keys - queries)
        else:
            hidden = np.array([0, keys // 2, keys])[:, None, None, None]
            scattered = rng.random((sequences, 1, queries, keys)) < 0.5
            kept = {"left": j >= hidden, "right": j < keys - hidden, "scattered": scattered}[test]
        added = np.where(kept, number(0), fill)
        with np.errstate(over="ignore"):
            scores = np.where(kept, scores, fill) if way == "chosen" else scores + added
        is_data = way == "given" or not callable(test)
        steps.append((len(arrays) if is_data else test, fill, way))
        if is_data:
            arrays.append(np.ascontiguousarray(added if way == "given" else kept))

    def constant(value):
        return relax.const(np.array(value, kind))

    def body(*xs):
        x = R.matmul(xs[0], R.permute_dims(xs[1], [0, 1, 3, 2]), kind) * constant(scale)
        rows, columns = R.expand_dims(R.arange(queries), 1), R.arange(keys)
        for source, fill, way in steps:
            mask = (
                source(R, rows, columns, relax.const(keys - queries, "int64"))
                if callable(source)
                else xs[source]
            )
            if way == "chosen":
                x = R.where(mask, x, constant(fill))
            else:
                x = x + (mask if way == "given" else R.where(mask, constant(0), constant(fill)))
        return R.matmul(R.astype(R.nn.softmax(x), dtype), xs[2])

    with np.errstate(invalid="ignore"):
        weights = np.exp(scores.astype("f8") - scores.astype("f8").max(3, keepdims=True))
    return graph_of(body, arrays), arrays, weights / weights.sum(3, keepdims=True) @ arrays[2].astype("f8")
