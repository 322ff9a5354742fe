"""Producers write straight into a concatenation."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from tests.support.compiled import TARGET
from tests.support.relax_graphs import assert_right, calls, graph, normal, on_the_cpu, planned_shapes
from tvm_memaccess.graph.automatic import fused


def emit(value):
    return relax.BlockBuilder.current().emit(value)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.anywhere
@pytest.mark.parametrize(("axis", "symbolic"), [(0, ()), (1, ()), (1, (24,))])
def test_matmuls_and_reductions_store_their_own_parts(axis, symbolic):
    def function(x, w):
        return op.concat(
            [op.matmul(x, w), op.nn.softmax(x), op.nn.relu(op.matmul(x, op.permute_dims(w)))], axis
        )

    def reference(x, w):
        return np.concatenate([x @ w, softmax(x), np.maximum(x @ w.T, 0)], axis)

    assert calls(assert_right(function, reference, normal(24, 32), normal(32, 32), symbolic=symbolic)) == 3


def dense(join, product, activate, is_nested):
    def function(x, *weights):
        parts = [product(x, weights[0])]
        for w in weights[1:]:
            whole = join(parts) if parts[1:] else parts[0]
            parts = [*([whole] if is_nested else parts), product(activate(whole), w)]
        return join(parts)

    return function


@pytest.mark.anywhere
@pytest.mark.parametrize("is_nested", [False, True])
def test_growing_concatenations_are_slices_of_the_last(is_nested):
    arrays = normal(40, 16), *(normal(rows, 16) / 4 for rows in (16, 16, 32, 48))
    ours = dense(lambda xs: emit(op.concat(xs, 1)), lambda x, w: emit(op.matmul(x, w)), op.tanh, is_nested)
    reference = dense(lambda xs: np.concatenate(xs, 1), np.matmul, np.tanh, is_nested)
    mod = fused(assert_right(ours, reference, *arrays), TARGET)
    assert planned_shapes(mod).count((40, 64)) == 4
    assert not any(name.name_hint.startswith("concatenate") for name in mod.functions)
    np.testing.assert_allclose(on_the_cpu(mod, arrays)[0], reference(*arrays), atol=1e-4)


@pytest.mark.anywhere
def test_a_part_may_be_an_argument_come_twice_or_be_returned():
    def function(x, w):
        y = emit(op.matmul(x, w))
        inner = emit(op.concat([x, y], 1))
        return op.concat([y, x, y, y], 1), inner, y

    def reference(x, w):
        return np.concatenate([x @ w, x, x @ w, x @ w], 1), np.concatenate([x, x @ w], 1), x @ w

    assert_right(function, reference, normal(24, 32), normal(32, 32))


def test_parts_that_are_not_whole_vectors_are_copied():
    def function(x, w):
        return op.concat([op.matmul(x, w), op.nn.softmax(x)], 1)

    mod = assert_right(function, lambda x, w: np.hstack([x @ w, softmax(x)]), normal(24, 33), normal(33, 33))
    assert planned_shapes(fused(mod, TARGET)).count((24, 66)) == 1


def test_a_rotation_of_halves_is_one_kernel():
    def function(x, y):
        first, second = (op.strided_slice(x, [1], [n], [n + 32]) for n in (0, 32))
        return op.concat([op.negative(second), first], 1) * y + x

    assert calls(graph(function, normal(512, 64), normal(64))) == 1


def test_costly_parts_are_not_fused_into_one_kernel():
    def function(w, *images):
        turned = (op.permute_dims(x, (0, 3, 1, 2)) for x in images)
        return op.nn.conv2d(op.concat([op.image.resize2d(x, (64, 64)) for x in turned], 1), w)

    images = (np.empty((16, n, n, 64), "float16") for n in (8, 16, 32))
    mod = fused(graph(function, np.empty((64, 192, 1, 1), "float16"), *images), TARGET)
    assert planned_shapes(mod).count((16, 192, 64, 64)) == 3
