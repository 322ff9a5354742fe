"""Compiles drawn layers for a few tokens, and judges each by NumPy: python -m tests.fuzz_decoders COUNT

Norms, products and gates follow each other in any order, and several are returned. Weights may be quantised.
"""

import random
import warnings

import numpy as np
from tvm import relax
from tvm.relax import op

import tvm_memaccess as ma

from .support.compiled import TINY
from .support.fuzzing import main
from .support.quantised import FORMS, quantised
from .support.relax_graphs import assert_right


def _rms(x):
    return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)


# Each has Relax's function and NumPy's. The first take a row and a gain, and the second two rows.
_WITH_A_GAIN = [
    (op.nn.rms_norm, lambda x, g: _rms(x) * g),
    (lambda x, g: op.nn.layer_norm(x, g, g, -1), lambda x, g: _rms(x - x.mean(1, keepdims=True)) * g + g),
    (
        lambda x, g: op.tanh(x) - op.max(x * g, -1, True),
        lambda x, g: np.tanh(x) - (x * g).max(1, keepdims=True),
    ),
]
_OF_TWO = [(op.add, np.add), (lambda x, y: op.tanh(x) * y, lambda x, y: np.tanh(x) * y)]
_HALVES = [
    (lambda x: op.tanh(op.split(x, 2, 1)[0]) * op.split(x, 2, 1)[1], lambda x: np.tanh(np.split(x, 2, 1)[0]) * np.split(x, 2, 1)[1]),
    (lambda x: op.concat([op.split(x, 2, 1)[1], x], 1), lambda x: np.concatenate([np.split(x, 2, 1)[1], x], 1)),
]  # fmt: skip


def _with_unpacked(weights):
    return (lambda x, *arrays: op.linear(x, weights.unpacked(*arrays))), lambda x, *_: x @ weights.values.T


def judge(seed):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    dtype, tokens = draw.choice(
        [("float32", 1), ("float16", 1), ("float16", 1), ("float16", draw.randint(2, 17))]
    )
    inputs = [rng.standard_normal((tokens, draw.choice((64, 72, 272, 320, 1040, 1088))))]
    rows, steps = [inputs[0]], []
    for _ in range(draw.randint(3, 9)):
        first = draw.choice([len(rows) - 1, max(len(rows) - 2, 0), draw.randrange(len(rows))])
        width, kind, taken, given = rows[first].shape[1], draw.random(), [first], []
        if kind < 0.2 and dtype == "float16" and width % 64 == 0:
            weights = quantised(draw.choice(FORMS), draw.choice((width, 128, 64, 7)), width, seed=seed)
            ours, theirs = _with_unpacked(weights)
            given = weights.arrays
        elif kind < 0.45:
            ours, theirs = op.linear, lambda x, w: x @ w.T
            given = [rng.standard_normal((draw.choice((width, 144, 144, 64, 7)), width)) / width**0.5]
        elif kind < 0.7:
            (ours, theirs), given = draw.choice(_WITH_A_GAIN), [1 + rng.standard_normal(width) / 8]
        elif kind < 0.9 or width % 2 or width > 1040:
            ours, theirs = draw.choice(_OF_TWO)
            taken.append(draw.choice([i for i, row in enumerate(rows) if row.shape[1] == width]))
        else:
            ours, theirs = draw.choice(_HALVES)
        rows.append(theirs(*(rows[i] for i in taken), *given))
        steps.append((ours, taken, slice(len(inputs), len(inputs) + len(given))))
        inputs += given
    returned = sorted({len(rows) - 1, *(draw.randrange(1, len(rows)) for _ in range(draw.randrange(4)))})

    def function(*tensors):
        made = [tensors[0]]
        for ours, taken, given in steps:
            made.append(relax.BlockBuilder.current().emit(ours(*(made[i] for i in taken), *tensors[given])))
        return tuple(made[i] for i in returned)

    with warnings.catch_warnings():
        warnings.simplefilter("error", ma.MemaccessWarning)
        arrays = (x.astype(dtype) if x.dtype == "float64" else x for x in inputs)
        how = {"options": draw.choice([TINY, None]), "tolerance": 2e-3 if dtype == "float32" else 5e-2}
        assert_right(function, lambda *_: [rows[i] for i in returned], *arrays, **how)


if __name__ == "__main__":
    main(judge, __doc__)
