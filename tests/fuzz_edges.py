"""Compiles Relax's operators, and judges each by NumPy on rows at the edges: python -m tests.fuzz_edges COUNT"""

import random
import warnings

import numpy as np

import tvm_memaccess as ma
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.simulator.size import TooLarge

from .support.compiled import TINY
from .support.edges import CHOICES, OPERATORS, SCALES, assert_right_at_the_edges, rows
from .support.fuzzing import main


def judge(seed):
    pick = random.Random(seed).choice
    name, axis = pick(sorted(OPERATORS)), pick([2, 2, 1, 0])
    dtype = pick(["float32", "float32", "float16", "bfloat16", "float64"])
    if dtype in {"group_norm": ["bfloat16"], "layer_norm": ["float64"], "rms_norm": ["float64"]}.get(
        name, ()
    ):
        dtype = "float32"  # Relax refuses them.
    shape = pick([2, 3, 5]), pick([4, 6, 14]), pick([7, 32, 40, 129, 1000])
    x = rows(np.random.default_rng(seed), shape, dtype, pick(SCALES if name in CHOICES else SCALES[:3]), axis)
    # Without the rules, a sum of 16-bit values is kept in 16 bits.
    rules = pick([True, True, True, False]) or (x.itemsize == 2 and name not in CHOICES)
    options = ma.Options(rules=rules, device=pick([None, TINY.device]))
    symbolic = [] if name == "topk" else pick([[], [], [shape[0]]])
    with warnings.catch_warnings():
        warnings.simplefilter("error", ma.MemaccessWarning)
        target = cuda_target(pick(["sm_90a", "sm_90a", "sm_80"]))
        try:
            assert_right_at_the_edges(name, x, axis, target, options, symbolic)
        except TooLarge:
            return {"too large to run"}
        except Exception as error:
            error.add_note(f"{name} of {dtype}{list(shape)} along {axis}, rules={rules}")
            raise


if __name__ == "__main__":
    main(judge, __doc__)
