"""A slice of `python -m tests.fuzz_rules`, and the computations on which it once found a fault.

`regressions/` has up to three files for each of those:

- `NAME.txt` is the function. Where it has `T.Range(0, ...)`, the axis starts at a 32-bit zero, as TE's do.
- `NAME.reference.txt` is the same with wider sums, for the CPU. A function with no sum of floats needs none.
- `NAME.npz` has the inputs, with floats as float16. One that is too large to run has none, and no reference.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import tvm_memaccess as ma
from tests.fuzz_rules import NO_REFERENCE, judge, judge_computation
from tests.support.compiled import TINY, parse
from tests.support.computations import Computation, without_fp8

FOLDER = Path(__file__).parent / "regressions"
RULES = ma.Options()
DLIGHT = ma.Options(rules=False)
TINY_DLIGHT = replace(TINY, rules=False)


class Regression(NamedTuple):
    """`shapes` has each argument's. `in_place` is the position of an input that is also the last output."""

    arch: str
    options: ma.Options
    shapes: list
    tolerance: float
    in_place: int | None = None


REGRESSIONS = {
    "empty_workspace": Regression("sm_90a", TINY_DLIGHT, [(1, 37, 0), (7, 37), (1, 0, 7)], 0.0002),
    "fp8_in_a_reduction": Regression("sm_75", RULES, [(9, 64, 4), (64, 9)], 0.3),
    "long_bfloat16_sum_without_rules": Regression("sm_90a", DLIGHT, [(2048,), (3, 1)], 0.06),
    "packed_weights_in_symbolic_rows": Regression("sm_90a", TINY, [(8, 8, 153), (2, 20), (2, 5), (153,), (2,)], 0.0002),
    "argmin_of_fp8": Regression("sm_90a", TINY, [(3, 256), (3,)], 0.3),
    "dlight_reduction_without_noalias": Regression("sm_75", TINY_DLIGHT, [(32,), (1,)], 0.0002),
    "constant_rounded_to_bfloat16": Regression("sm_75", RULES, [(32, 100), (100,), (100,), (100,)], 0.06),
    "divisor_of_32_bits": Regression("sm_90a", DLIGHT, [(3, 17, 4194304, 31), (88080426, 39)], 0.0002),
    "vector_at_a_symbolic_offset": Regression("sm_89", TINY, [(512, 128), (65536,), (64,), (65600,)], 0),
    "loop_of_two_billion_statements": Regression("sm_120", TINY_DLIGHT, [(2147483656,), ()], 0.0002),
    "bools_in_a_cluster": Regression("sm_90", TINY, [(7, 256, 64), (7, 256, 64), (7, 256, 64), (7, 256)], 0.01),
    "stream_of_bfloat16_on_sm_75": Regression("sm_75", TINY_DLIGHT, [(4099, 5), (65,), (4099, 65)], 0.06),
    "in_place_element_that_all_threads_read": Regression("sm_90", RULES, [(128,), (), (128,), ()], 0.01, in_place=1),
}  # fmt: skip


def stored_computation(name):
    case = REGRESSIONS[name]
    func = parse((FOLDER / f"{name}.txt").read_text())
    dtypes = [str(param.dtype) for param in func.params]
    wide = FOLDER / f"{name}.reference.txt"
    reference = parse(wide.read_text()) if wide.exists() else without_fp8(func)
    inputs = None
    if (data := FOLDER / f"{name}.npz").exists():
        with np.load(data) as arrays:
            inputs = [array.astype(dtype) for array, dtype in zip(arrays.values(), dtypes, strict=False)]
    shapes = list(zip(case.shapes, dtypes, strict=True))
    return Computation([], func, reference, shapes, inputs, case.tolerance, case.in_place)


@pytest.mark.anywhere
@pytest.mark.parametrize("seed", [*range(10, 30), 5156])
def test_a_drawn_computation(seed):
    assert judge(seed) != {NO_REFERENCE}


@pytest.mark.anywhere
@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_computation_that_once_failed(name):
    case = REGRESSIONS[name]
    assert judge_computation(stored_computation(name), case.arch, case.options) != {NO_REFERENCE}
