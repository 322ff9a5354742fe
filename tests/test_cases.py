import numpy as np
import pytest

import tvm_memaccess as ma
from tvm_memaccess.options import cuda_target

from .cases import CASES, launches
from .support import interpreter
from .support.compiled import lowered, ptx

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@each_case
def test_ptx(case):
    text = ptx(case.build(), case.arch)
    assert [e.text for e in case.safety if not e.holds(text)] == []
    missed = [e.text for e in case.gains if not e.holds(text)]
    if missed and not case.scheduled:
        pytest.xfail("dlight's element-wise schedule is scalar, and there is no rule of our own yet")
    assert missed == []


@pytest.mark.parametrize("case", [case for case in CASES if case.scheduled], ids=lambda case: case.name)
def test_values_on_the_cpu(case):
    func = lowered(case.build(), arch=case.arch)[0]
    for inputs, outputs in launches(case):
        args = (
            inputs
            + [np.full(output.shape, 91, output.dtype) for output in outputs][
                len(inputs) + len(outputs) - len(func.params) :
            ]
        )
        interpreter.run(func, args)
        for got, wanted in zip(args[-len(outputs) :], outputs, strict=True):
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.gpu
@each_case
def test_values_on_the_gpu(case):
    for inputs, outputs in launches(case):
        ma.check(
            case.build(), cuda_target(case.arch), *inputs, reference=lambda *_, o=outputs: o, tolerance=0
        )
