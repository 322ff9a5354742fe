"""Gated linear attention in chunks, which no rule has. Each token decays a state, and adds to it."""

import math

from tvm_memaccess import tile


@tile.kernel
def linear_attention(q, k, v, log_decay, out, chunk=64):
    sequences, heads, tokens, width = q.shape
    scale = 1 / math.sqrt(width)
    for task in tile.walk((sequences, heads), 1):
        sequence, head = task.corner
        causal = tile.arange(chunk)[:, None] >= tile.arange(chunk)[None, :]
        state = tile.zeros((width, width))
        for first in tile.loop(0, tokens, chunk):
            at = sequence, head, first, 0
            queries = tile.load(q, at, (chunk, width))
            keys = tile.load(k, at, (chunk, width))
            values = tile.load(v, at, (chunk, width))
            gates = tile.load(log_decay, (sequence, head, first), (chunk,)).astype("float32")
            so_far = tile.scan(gates)
            whole = tile.reduce(gates, "sum")
            decay = tile.exp(so_far[:, None] - so_far[None, :])
            scores = tile.where(causal, tile.dot(queries, keys.T) * decay, 0)
            result = tile.dot(queries, state.astype(q.dtype)) * tile.exp(so_far)[:, None]
            result = tile.dot(scores.astype(v.dtype), values, result)
            tile.store(out, at, result * scale)
            faded = (keys * tile.exp(whole - so_far)[:, None]).astype(k.dtype)
            state = tile.dot(faded.T, values, state * tile.exp(whole))


def reference(xp, q, k, v, log_decay):
    q, k, v, log_decay = (xp.asarray(x, dtype=xp.float32) for x in (q, k, v, log_decay))
    state = 0
    rows = []
    for t in range(q.shape[2]):
        state = xp.exp(log_decay[:, :, t, None, None]) * state + k[:, :, t, :, None] * v[:, :, t, None, :]
        rows.append((q[:, :, t, :, None] * state).sum(2))
    return xp.stack(rows, 2) / math.sqrt(q.shape[3])
