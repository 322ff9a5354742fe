"""`ma.tile` in NumPy, which runs a kernel's Python as it stands. It shares no code with the package."""

import itertools
from types import SimpleNamespace

import numpy as np


def _each(given):
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def walk(shape, steps, cuts=None, **_):
    shape, steps = _each(shape), _each(steps)
    steps = (1,) * (len(shape) - len(steps)) + steps
    spans = [slice(0, shape[0])] if cuts is None else map(slice, cuts[:-1], cuts[1:])
    for segment, span in enumerate(spans):
        sizes = span.stop - span.start, *shape[1:]
        for corner in itertools.product(*(range(0, n, step) for n, step in zip(sizes, steps, strict=True))):
            yield SimpleNamespace(corner=tuple(map(np.int32, corner)), segment=segment, span=span)


def loop(*bounds, step=1):
    return map(np.int32, range(*bounds)[::step])


def _indices(array, at, shape):
    at = list(_each(at))
    if not any(np.ndim(i) for i in at):
        for back, side in enumerate(shape[::-1], 1):
            at[-back] = at[-back] + np.arange(side).reshape(-1, *[1] * (back - 1))
    at = np.broadcast_arrays(*at)
    return at, np.all([(i >= 0) & (i < n) for i, n in zip(at, array.shape, strict=True)], 0)


def load(array, at=(), shape=(), other=0, where=True):
    at, inside = _indices(array, at, _each(shape))
    inside = inside & where
    result = np.full(np.shape(inside), other, array.dtype)
    result[inside] = array[tuple(i[inside] for i in at)]
    return result[()]


def _written(array, at, value, where):
    at, inside = _indices(array, at, np.broadcast_shapes(np.shape(value), np.shape(where)))
    inside = inside & where
    return tuple(i[inside] for i in at), np.broadcast_to(value, inside.shape)[inside].astype(array.dtype)


def store(array, at, value, where=True, unique=False):
    index, values = _written(array, at, value, where)
    array[index] = values


def atomic_add(array, at, value, where=True):
    np.add.at(array, *_written(array, at, value, where))


def _wide(x):
    return x if x.dtype.itemsize >= 4 else x.astype("float32" if "float" in str(x.dtype) else "int32")


def dot(a, b, total=0):
    return (_wide(a) @ _wide(b) + total).astype(_wide(a).dtype)


_COMBINES = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def reduce(x, how, axis=-1, keepdims=False):
    if how.startswith("arg"):
        return getattr(np, how)(x, axis, keepdims=keepdims)
    return _COMBINES[how].reduce(_wide(x), axis, _wide(x).dtype, keepdims=keepdims)


def scan(x, how="sum", axis=-1, exclusive=False):
    """Only a sum may be exclusive."""
    running = _COMBINES[how].accumulate(_wide(x), axis, _wide(x).dtype)
    return running - x if exclusive else running


def full(shape, value, dtype="float32"):
    return np.full(shape, value, dtype)


def zeros(shape, dtype="float32"):
    return np.zeros(shape, dtype)


def arange(size):
    return np.arange(size, dtype="int32")


where, maximum, minimum, exp, exp2, sqrt = np.where, np.maximum, np.minimum, np.exp, np.exp2, np.sqrt
