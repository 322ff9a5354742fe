"""Runs generated kernels with and without remapping, and compares their bits: python -m tests.fuzz_remap"""

import random
import re
import warnings

import numpy as np
import tvm

import tvm_memaccess as ma
from tvm_memaccess.runtime import gpu
from tvm_memaccess.simulator.function import Simulator

from .support import fuzzing
from .support.compiled import TARGET, copies, parse, simulated
from .support.streams import random_stream
from .support.teams import random_team
from .support.walks import random_walk

GENERATORS = random_stream, random_team, random_stream, random_walk
REFUSED = "left out: its request is refused"


def in_the_simulator(func, args, options):
    mod, decisions = simulated(func, TARGET, options)
    Simulator(mod).run("main", results := copies(args))
    return results, decisions


def on_the_gpu(func, args, options):
    arrays = {id(arg): tvm.runtime.tensor(arg, tvm.cuda()) for arg in args if isinstance(arg, np.ndarray)}
    ma.compile(func, TARGET, options=options)(*(results := [arrays.get(id(arg), arg) for arg in args]))
    decisions = simulated(func, TARGET, options)[1]
    return [arg if isinstance(arg, int) else arg.numpy() for arg in results], decisions


def assert_same_bits(results, wanted):
    for got, value in zip(results, wanted, strict=True):
        if isinstance(got, np.ndarray):
            got = np.where((got != got) & (value != value), value, got)  # NumPy's NaNs differ in their sign.
            np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), value.view(f"u{got.itemsize}"))


def runner(machine):
    return in_the_simulator if machine == "simulator" else on_the_gpu


def assert_remapped(device, mod, args, code, run=in_the_simulator):
    """The rewrite with that code is applied, and keeps every bit."""
    wanted, _ = run(mod, args, ma.Options(remap=False, device=device))
    results, decisions = run(mod, args, ma.Options(device=device))
    assert code in {decision.code for decision in decisions}
    assert_same_bits(results, wanted)


def judge(stream, run=in_the_simulator):
    """Raises unless remapping keeps every bit. Returns the rewrites that were applied."""
    plain = parse(re.sub(r"memaccess\.(coarsen|fold)", "unused", stream.script))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ma.MemaccessWarning)
        wanted, _ = run(plain, stream.args, ma.Options(remap=False, device=stream.device))
        try:
            results, decisions = run(parse(stream.script), stream.args, ma.Options(device=stream.device))
        except ma.MemaccessError as error:
            if not str(error).startswith(("coarsen(", "fold(")):
                raise
            return {REFUSED}
    assert_same_bits(results, wanted)
    return {decision.code for decision in decisions if decision.lever == "remap" and decision.applied}


def _judge_seed(seed):
    stream = GENERATORS[seed % len(GENERATORS)](random.Random(seed))
    return judge(stream, in_the_simulator if gpu.why_no_gpu() else on_the_gpu)


if __name__ == "__main__":
    fuzzing.main(_judge_seed, __doc__)
