import numpy as np
import pytest

import tvm_memaccess as ma
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime.program import entry_of

from .cases import CASES, launches
from .support.compiled import assert_same, ptx

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@each_case
def test_ptx(case):
    text = ptx(case.build(), case.arch)
    assert [e.text for e in case.safety if not e.holds(text)] == []
    assert [e.text for e in case.gains if not e.holds(text)] == []


@each_case
def test_values_in_the_simulator(case):
    func = case.build()
    for inputs, outputs in launches(case):
        missing = outputs[len(inputs) + len(outputs) - len(entry_of(func).params) :]
        args = inputs + [np.full(output.shape, 91, output.dtype) for output in missing]
        ma.simulate(func, cuda_target(case.arch), *args)
        assert_same(args[-len(outputs) :], outputs)


@pytest.mark.gpu
@each_case
def test_values_on_the_gpu(case):
    for inputs, outputs in launches(case):
        ma.check(
            case.build(), cuda_target(case.arch), *inputs, reference=lambda *_, o=outputs: o, tolerance=0
        )
