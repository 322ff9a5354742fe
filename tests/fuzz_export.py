"""Exports generated kernels and builds them with nvcc: python -m tests.fuzz_export COUNT [--gpu]

On a GPU each must give the bits of `ma.compile`'s. Without one, it must assemble to the same kinds of instruction.
"""

import random
import warnings

import tvm_memaccess as ma
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime import gpu

from .fuzz_rules import arguments
from .support import fuzzing
from .support.compiled import meaning, parse
from .support.computations import random_computation
from .support.exported import assert_same_bits_on_the_gpu, both_assembled
from .support.generator import random_kernel
from .support.streams import random_stream
from .support.teams import random_team
from .support.walks import random_walk

TARGET = cuda_target("sm_90a")


def _computation(rng):
    while (drawn := random_computation(rng.randrange(1 << 30))).inputs is None:  # It is too large to run.
        pass
    return drawn.func, arguments(drawn), None


def _script(rng):
    drawn = random_kernel(rng)
    meaning(func := parse(drawn.script), drawn.args)  # It raises if the source has a fault.
    return func, drawn.args, None


def _remapped(rng):
    drawn = rng.choice([random_stream, random_team, random_walk])(rng)
    return parse(drawn.script), drawn.args, ma.Options(device=drawn.device)


# Each gives a function, its arguments and its options.
DRAWS = {"computation": _computation, "script": _script, "remapped": _remapped}


def _judge_seed(seed):
    name = list(DRAWS)[seed % len(DRAWS)]
    warnings.simplefilter("ignore", ma.MemaccessWarning)
    try:
        func, args, options = DRAWS[name](random.Random(seed))
        ma.explain(func, TARGET, options=options)
    except ma.MemaccessError:
        return {"left out: it has a fault, or a request that cannot be met"}
    if gpu.why_no_gpu():
        exported, compiled = both_assembled(func, TARGET, options)
        return {name, *(["other kinds of instruction"] if exported.keys() != compiled.keys() else [])}
    assert_same_bits_on_the_gpu(func, TARGET, args, options)
    return {name}


if __name__ == "__main__":
    fuzzing.main(_judge_seed, __doc__)
