"""A linear layer with its bias and a ReLU."""

from tvm_memaccess import tile


@tile.kernel
def linear(x, w, bias, out, rows=128, columns=256, depth=64):
    for task in tile.walk(out.shape, (rows, columns)):
        top, left = task.corner
        total = tile.zeros((rows, columns))
        for k in tile.loop(0, x.shape[1], depth):
            a = tile.load(x, (top, k), (rows, depth))
            b = tile.load(w, (left, k), (columns, depth))
            total = tile.dot(a, b.T, total)
        total += tile.load(bias, left, (columns,))
        tile.store(out, task.corner, tile.maximum(total, 0))


def reference(xp, x, w, bias):
    return xp.maximum(x.astype("float32") @ w.astype("float32").T + bias.astype("float32"), 0)
