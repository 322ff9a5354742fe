"""Compiles drawn attention, and judges each by NumPy: python -m tests.fuzz_attention COUNT"""

import random
import warnings

from tvm import tirx

import tvm_memaccess as ma
from tvm_memaccess.arch import cuda_target

from .support.attention import whole
from .support.fuzzing import main
from .support.hopper import TWO_SMS, assert_close, result_of
from .support.tensors import graph


def judge(seed):
    pick = random.Random(seed).choice
    arch, dtype = (
        pick(["sm_90a"] * 3 + ["sm_80", "sm_75"]),
        pick(["float16", "float16", "bfloat16", "float32"]),
    )
    queries, width = pick([1, 3, 17, 64, 130]), pick([32, 40, 64, 80, 96, 128, 256])
    keys, heads, sequences = queries + pick([0, 0, 1, 70, 200]), pick([(1, 1), (2, 1), (6, 2)]), pick([1, 2])
    mask = pick([None, "TopLeft", "BottomRight"])
    body, arrays, wanted = whole(
        *(queries, keys, width, heads, dtype, pick([None, None, 64])),
        bias=pick([None, None, (pick([1, sequences]), pick([1, heads[0]]), pick([1, queries]), keys)]),
        scale=pick([None, None, 0.3, -0.1]),
        mask=mask,
        window=mask and pick([None, None, 1, 50]),
        sequences=sequences,
    )
    kinds = [[list(array.shape), dtype] for array in arrays]
    if len(arrays) == 3 and pick([False, True]):
        kinds[0][0][1], kinds[1][0][1] = (tirx.Var(name, "int64") for name in "mn")
        kinds[2][0][1] = kinds[1][0][1]
    with warnings.catch_warnings():
        warnings.simplefilter("error", ma.MemaccessWarning)
        assert_close(result_of(graph(body, *kinds), arrays, cuda_target(arch), pick([TWO_SMS, None])), wanted)


if __name__ == "__main__":
    main(judge, __doc__)
