"""Causal attention with an online softmax, over arrays of [sequences, heads, tokens, width]."""

import math

from tvm_memaccess import tile


@tile.kernel
def attention(q, k, v, out, rows=128, keys=128):
    sequences, heads, tokens, width = q.shape
    group = heads // k.shape[1]  # how many heads share their keys
    scale = math.log2(math.e) / math.sqrt(width)
    for task in tile.walk((sequences, heads, tokens), rows):
        sequence, head, first = task.corner
        queries = tile.load(q[sequence, head], (first, 0), (rows, width))
        places = first + tile.arange(rows)[:, None]
        top = tile.full((rows, 1), -math.inf)
        total = tile.zeros((rows, 1))
        result = tile.zeros((rows, width))
        for start in tile.loop(0, first + rows, keys):
            at = sequence, head // group, start, 0
            scores = tile.dot(queries, tile.load(k, at, (keys, width)).T)
            scores = tile.where(start + tile.arange(keys) <= places, scores, -math.inf)
            old, top = top, tile.maximum(top, tile.reduce(scores, "max", keepdims=True))
            rescale = tile.exp2((old - top) * scale)
            weights = tile.exp2(scores * scale - top * scale)
            total = total * rescale + tile.reduce(weights, "sum", keepdims=True)
            values = tile.load(v, at, (keys, width))
            result = tile.dot(weights.astype(v.dtype), values, result * rescale)
        tile.store(out[sequence, head], (first, 0), result * (1 / total))


def reference(xp, q, k, v):
    q, k, v = (x.astype("float32") for x in (q, k, v))
    k, v = (xp.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[3])
    scores = xp.where(xp.tri(q.shape[2], dtype=bool), scores, -math.inf)
    weights = xp.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v
