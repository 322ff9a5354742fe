"""Runs generated kernels with and without remapping, and compares their bits: python -m tests.fuzz_remap"""

import argparse
import functools
import itertools
import multiprocessing
import random
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import tvm

import tvm_memaccess as ma
from tvm_memaccess.simulator.function import Simulator

from .support.compiled import TARGET, copies, parse, simulated
from .support.streams import random_stream

# So small a card is filled by a few blocks.
TINY = ma.Device(sm_count=1, l2_bytes=50 << 20, shared_bytes_per_sm=228 << 10, threads_per_sm=128)
REWRITES = ("merged", "widened", "joined", "ahead", "kept", "padded", "swizzled", "folded")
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
            np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), value.view(f"u{got.itemsize}"))


def judge(stream, run=in_the_simulator):
    """Raises unless remapping keeps every bit. Returns the rewrites that were applied."""
    plain = parse(re.sub(r"memaccess\.(coarsen|fold)", "unused", stream.script))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ma.MemaccessWarning)
        wanted, _ = run(plain, stream.args, ma.Options(remap=False, device=TINY))
        try:
            results, decisions = run(parse(stream.script), stream.args, ma.Options(device=TINY))
        except ma.MemaccessError as error:
            if not str(error).startswith(("coarsen(", "fold(")):
                raise
            return {REFUSED}
    assert_same_bits(results, wanted)
    return {decision.code for decision in decisions if decision.lever == "remap" and decision.applied}


def _judge_seed(seed, gpu):
    try:
        return judge(random_stream(random.Random(seed)), on_the_gpu if gpu else in_the_simulator)
    except Exception as error:
        print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:400]}", flush=True)
        return {"FAILED"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--gpu", action="store_true", help="run on a GPU, and not in the simulator")
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        seeds = range(options.first, options.first + options.count)
        counts = Counter(itertools.chain(*pool.map(functools.partial(_judge_seed, gpu=options.gpu), seeds)))
    for name in (*REWRITES, REFUSED, "FAILED"):
        print(f"| {name} | {counts[name]} | {counts[name] / options.count:.0%} |")
    sys.exit(counts["FAILED"] > 0)


if __name__ == "__main__":
    main()
