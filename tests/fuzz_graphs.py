"""Compiles drawn Relax graphs, and judges each by NumPy: python -m tests.fuzz_graphs COUNT

Their tensors have several users and several are returned, which is what fusing can get wrong.
"""

import random
import warnings

import numpy as np
from tvm import relax
from tvm.relax import op

import tvm_memaccess as ma

from .support.compiled import TINY
from .support.fuzzing import main
from .support.relax_graphs import assert_right


def _softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def _step(draw, shapes):
    """An operator in Relax and in NumPy, and the tensors that it takes."""
    first = draw.choice([len(shapes) - 1] * len(shapes) + list(range(len(shapes))))
    shape = shapes[first]
    axis, order = draw.randrange(3), draw.sample(range(3), 3)
    fits = [
        i
        for i, other in enumerate(shapes)
        if all(1 in pair or pair[0] == pair[1] for pair in zip(shape, other, strict=True))
    ]
    k, half, turned = draw.randint(1, min(shape[axis], 5)), draw.randrange(2), (shape[0], shape[2], shape[1])
    unary = [
        (op.tanh, np.tanh),
        (lambda x: op.mean(x, axis, True), lambda x: x.mean(axis, keepdims=True)),
        (lambda x: op.variance(x, axis, True), lambda x: x.var(axis, keepdims=True)),
        (lambda x: op.max(x, order[:2], True), lambda x: x.max(tuple(order[:2]), keepdims=True)),
        (lambda x: op.nn.softmax(x, axis), lambda x: _softmax(x, axis)),
        (lambda x: op.cumsum(x, axis), lambda x: x.cumsum(axis)),
        (lambda x: op.permute_dims(x, order), lambda x: x.transpose(order)),
        (lambda x: op.reshape(x, [x.ty.shape[i] for i in (0, 2, 1)]), lambda x: x.reshape(turned)),
        (lambda x: op.topk(x, k, axis, "values"), lambda x: -np.sort(-x, axis).take(range(k), axis)),
        (lambda x: op.nn.max_pool1d(x, 3, padding=1), lambda x: np.max([np.pad(x, [(0, 0), (0, 0), (1, 1)], "edge")[..., i : i + shape[2]] for i in range(3)], 0)),
        (lambda x: op.matmul(x, op.permute_dims(x, (0, 2, 1))), lambda x: x @ x.transpose(0, 2, 1)),
    ]  # fmt: skip
    if shape[axis] % 2 == 0:
        unary.append((lambda x: op.split(x, 2, axis)[half], lambda x: np.split(x, 2, axis)[half]))
    if draw.random() < 0.4:
        return *draw.choice([(op.add, np.add), (op.multiply, np.multiply)]), (first, draw.choice(fits))
    return *draw.choice(unary), (first,)


def judge(seed):
    draw = random.Random(seed)
    shape = draw.choice((1, 3, 6)), draw.choice((4, 16, 33)), draw.choice((8, 37, 72))
    inputs = [np.random.default_rng(seed + i).standard_normal(shape).astype("float32") for i in range(2)]
    values, steps = [x.astype("float64") for x in inputs], []
    for _ in range(draw.randint(3, 8)):
        ours, theirs, taken = _step(draw, [value.shape for value in values])
        values.append(theirs(*(values[i] for i in taken)))
        steps.append((ours, taken))
    returned = sorted({len(values) - 1, *(draw.randrange(2, len(values)) for _ in range(draw.randrange(3)))})

    def function(*tensors):
        tensors = list(tensors)
        for ours, taken in steps:
            tensors.append(relax.BlockBuilder.current().emit(ours(*(tensors[i] for i in taken))))
        return tuple(tensors[i] for i in returned)

    symbolic = [n for n in shape if n in (3, 33, 37) and draw.random() < 0.5]
    with warnings.catch_warnings():
        warnings.simplefilter("error", ma.MemaccessWarning)
        settings = {"symbolic": symbolic, "options": draw.choice([TINY, None]), "tolerance": 2e-3}
        assert_right(function, lambda *_: [values[i] for i in returned], *inputs, **settings)


if __name__ == "__main__":
    main(judge, __doc__)
