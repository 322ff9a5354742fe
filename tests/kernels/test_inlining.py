"""The code for a long computation, or one with many inputs, grows with it and no faster."""

import functools
import warnings

import numpy as np
import pytest
from tvm import relax, te, tirx, topi

import tvm_memaccess as ma
from tests.support.compiled import TARGET, cuda
from tests.support.relax_graphs import assert_right, graph, rules_of
from tests.support.tensors import assert_gives, function, tensor

X = np.random.default_rng(0).uniform(0.05, 0.2, (6, 32)).astype("float32")


@pytest.fixture(autouse=True)
def _no_warnings():
    with warnings.catch_warnings(action="error", category=ma.MemaccessWarning):
        yield


def iterated(step, count, emit=lambda x: x):
    return lambda a: functools.reduce(lambda x, _: emit(step(x, a)), range(count), a)


def emit(x):
    return relax.BlockBuilder.current().emit(x)


def squared(x, a):
    return x * x + a


def test_a_value_that_is_used_twice_is_computed_once():
    short, long = (graph(iterated(squared, count, emit), X) for count in (10, 40))
    assert len(cuda(long)) < 4 * len(cuda(short))
    assert rules_of(long) == {"elementwise"}


@pytest.mark.anywhere
@pytest.mark.parametrize("rules", [True, False])
def test_an_iteration(rules):
    assert_right(iterated(squared, 20, emit), iterated(squared, 20), X, options=ma.Options(rules=rules))


AROUND = {
    "a sum": (lambda y: topi.sum(y, 1), lambda y: y.sum(1)),
    "padding": (lambda y: topi.nn.pad(y, (1, 2)), lambda y: np.pad(y, [(1, 1), (2, 2)])),
    "two places": (lambda y: y - topi.flip(y, 1), lambda y: y - y[:, ::-1]),
    "a matmul": (lambda y: topi.nn.matmul(y, y, transpose_b=True), lambda y: y @ y.T),
    "a scan": (lambda y: topi.cumsum(y, 1), lambda y: y.cumsum(1)),
    "a transpose": (topi.transpose, np.transpose),
}


@pytest.mark.anywhere
@pytest.mark.parametrize("name", AROUND)
def test_an_iteration_within_other_work(name):
    ours, theirs = AROUND[name]
    x, steps = tensor(X.shape), iterated(squared, 12)
    assert_gives(function(x, ours(steps(x))), [X], theirs(steps(X.astype("float64"))))


@pytest.mark.anywhere
def test_an_iteration_on_integers_with_choices_that_indexes():
    def step(where, x, a):
        return where(x % 2 > 0, x * 3 + a, x // 2) % 32

    def in_tvm(x, a):
        return te.compute(x.shape, lambda i: step(tirx.Select, x[i], a[i]))

    ids, table = tensor([50], "int32"), tensor([32], name="T")
    hashed, values = iterated(in_tvm, 30)(ids), np.arange(50, dtype="int32")
    func = function(ids, table, te.compute(ids.shape, lambda i: table[hashed[i]]))
    assert_gives(func, [values, X[0]], X[0][iterated(functools.partial(step, np.where), 30)(values)])


def test_a_chain_of_500_operators():
    assert_right(
        iterated(lambda x, _: relax.op.tanh(x), 500, emit), iterated(lambda x, _: np.tanh(x), 500), X
    )


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("ours", "theirs", "count"),
    [
        (lambda xs: relax.op.concat(xs, 1), lambda xs: np.concatenate(xs, 1), 300),
        (lambda xs: relax.op.stack(xs, 1), lambda xs: np.stack(xs, 1), 70),
        (lambda xs: functools.reduce(lambda a, b: emit(a + b), xs), sum, 80),
    ],
    ids=["concat", "stack", "sum"],
)
def test_many_inputs(ours, theirs, count):
    arrays = [X[:2, :3] + np.float32(i) for i in range(count)]
    assert_right(lambda *xs: ours(xs), lambda *xs: theirs(xs), *arrays)


def test_past_the_limits_of_size_a_function_is_refused():
    x = tensor([4])
    func = function(x, te.compute(x.shape, lambda i: iterated(lambda v, _: tirx.tanh(v), 2100)(x[i])))
    with pytest.raises(ma.MemaccessError, match=r"nested \d+ deep, and the limit is 2000"):
        ma.compile(func, TARGET)
    with pytest.raises(ma.MemaccessError, match="4002 parameters"):
        ma.compile(function(*(tensor([4]) for _ in range(4000)), x, topi.exp(x)), TARGET)
