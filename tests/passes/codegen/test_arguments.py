"""A call is right on any arrays, or is refused before its first launch."""

import numpy as np
import pytest
import tvm
from tvm import te, topi

import tvm_memaccess as ma
from tests.support.compiled import TARGET, TINY, kernel, parse
from tests.support.tensors import function, tensor
from tvm_memaccess.runtime import gpu

SIZE = 4096


def mapping(formula, noalias=True):
    x = tensor([SIZE])
    func = function(x, te.compute(x.shape, lambda i: formula(x, i), name="Y"))
    return func if noalias else func.without_attr("tirx.noalias")


def doubled(x, i):
    return x[i] * 2


def reversed_(x, i):
    return x[SIZE - 1 - i]


def call(func, first, second):
    """Passes two views of one array, which start at those elements. Returns the array before and after."""
    xp = np if gpu.why_no_gpu() else gpu.require_cupy("the test")
    memory = xp.arange(3 * SIZE, dtype="float32")
    before, views = memory.copy(), [memory[start : start + SIZE] for start in (first, second)]
    try:
        if xp is np:
            ma.simulate(func, TARGET, *views, options=TINY)
        else:
            ma.compile(func, TARGET, options=TINY)(*views)
    except ma.MemaccessError:
        assert (memory == before).all()
        raise
    return before[first : first + SIZE], views[1]


@pytest.mark.anywhere
@pytest.mark.parametrize(("first", "second", "name"), [(1, 2 * SIZE, "X"), (0, SIZE + 2, "Y")])
def test_a_view_that_is_less_aligned_than_its_accesses_is_refused(first, second, name):
    with pytest.raises(ma.MemaccessError, match=f"{name} must start at a multiple of 16 bytes.*align=4"):
        call(mapping(doubled), first, second)


@pytest.mark.anywhere
def test_a_view_needs_no_more_alignment_than_its_accesses():
    x, y = call(mapping(doubled), 4, SIZE + 12)
    assert (y == 2 * x).all()
    x, y = call(parse(mapping(doubled).script().replace('"float32")', '"float32", align=4)')), 1, SIZE + 3)
    assert (y == 2 * x).all()


def test_llvm_keeps_the_checks():
    host = ma.compile(mapping(doubled), TARGET, options=TINY).mod.inspect_source("ll")
    assert "X must start at a multiple" in host and "X and Y overlap" in host


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("formula", "noalias", "second", "words"),
    [
        (doubled, False, 8, "apart, or be one array"),
        (doubled, True, 8, "apart, or be one array"),
        (reversed_, False, 0, "some threads would read X"),
        (reversed_, True, 0, "tirx.noalias says"),
    ],
)
def test_an_overlap_that_would_race_is_refused(formula, noalias, second, words):
    with pytest.raises(ma.MemaccessError, match=f"X and Y overlap, and .*{words}"):
        call(mapping(formula, noalias), 0, second)


@pytest.mark.anywhere
def test_an_elementwise_function_runs_in_place():
    x, y = call(mapping(doubled, noalias=False), 0, 0)
    assert (y == 2 * x).all()


@pytest.mark.gpu
@pytest.mark.parametrize("is_scheduled", [False, True])
def test_it_does_so_on_a_gpu_in_spite_of_noalias(is_scheduled):
    sch = tvm.s_tir.Schedule(mapping(doubled))
    if is_scheduled:
        for loop, axis in zip(
            sch.split(*sch.get_loops("Y"), [None, 128]), ["blockIdx.x", "threadIdx.x"], strict=True
        ):
            sch.bind(loop, axis)
    x, y = call(sch.mod, 0, 0)
    assert (y == 2 * x).all()


def test_a_scheduled_kernel_with_noalias_is_checked_too():
    a = np.zeros((2, 4096), "int32")
    with pytest.raises(ma.SimulationError, match="A and B overlap"):
        ma.simulate(kernel("B[b, t] = A[b, t + 1]"), TARGET, a, 0, a)


def test_inputs_may_overlap_each_other():
    x, y, a = tensor([8]), tensor([8], name="Y"), np.arange(12, dtype="float32")
    assert (ma.simulate(function(x, y, topi.add(x, y)), TARGET, a[:8], a[4:]) == a[:8] + a[4:]).all()
