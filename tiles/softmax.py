"""A softmax along the rows of a matrix. A task takes one row, whole."""

import math

from tvm_memaccess import tile


@tile.kernel
def softmax(x, out, width):
    for task in tile.walk(x.shape[0], 1):
        at = task.corner[0], 0
        row = tile.load(x, at, (width,), other=-math.inf).astype("float32")
        weights = tile.exp(row - tile.reduce(row, "max"))
        tile.store(out, at, weights * (1 / tile.reduce(weights, "sum")))


def reference(xp, x):
    x = x.astype("float32")
    weights = xp.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
