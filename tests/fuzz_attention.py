"""Compiles drawn attention, and judges each by NumPy: python -m tests.fuzz_attention COUNT"""

import random
import warnings

from tvm import tirx

import tvm_memaccess as ma
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime import gpu

from .support.attention import FILLS, MASKS, WAYS, masked_twice, whole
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
    keys, heads, sequences = (
        queries + pick([0, 0, 1, 70, 200, 300]),
        pick([(1, 1), (2, 1), (6, 2)]),
        pick([1, 2]),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", ma.MemaccessWarning)
        target, device = cuda_target(arch), pick([TWO_SMS, None])
        if not gpu.why_no_gpu():
            target = cuda_target("sm_90a" if arch == "sm_90a" else gpu.architecture())
        if pick([False, True]):
            mod, arrays, wanted = _whole(pick, queries, keys, width, heads, dtype, sequences)
        else:
            masks = [(pick(sorted(MASKS)), pick(FILLS), pick(WAYS)) for _ in range(2)]
            mod, arrays, wanted = masked_twice(
                masks, queries, pick([queries, keys]), width, dtype, seed, pick(["float32", dtype])
            )
        assert_close(result_of(mod, arrays, target, device), wanted)


def _whole(pick, queries, keys, width, heads, dtype, sequences):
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
    return graph(body, *kinds), arrays, wanted


if __name__ == "__main__":
    main(judge, __doc__)
