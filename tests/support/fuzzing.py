"""The command line of a fuzzer."""

import argparse
import functools
import itertools
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tvm_memaccess.runtime import gpu

FAILED = "FAILED"


def _outcome(judge, on_gpu, seed):
    os.environ |= {"TVM_MEMACCESS_CACHE": "off", "TVM_MEMACCESS_JOBS": "1"}
    if not on_gpu:
        gpu.why_no_gpu = lambda: "the fuzzer hides it"
    try:
        return judge(seed) or ()
    except Exception as error:
        words = " ".join([*getattr(error, "__notes__", ()), *str(error).split()])
        print(f"seed {seed}: {type(error).__name__}: {words[:500]}", flush=True)
        return {FAILED}


def main(judge, description):
    """`judge` takes a seed. It raises on a failure, and may return words for what happened, which are counted."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--gpu", action="store_true", help="run on the GPU, and not in the simulator")
    options = parser.parse_args()
    if options.gpu and (reason := gpu.why_no_gpu()):
        parser.error(reason)
    seeds = range(options.first, options.first + options.count)
    outcome = functools.partial(_outcome, judge, options.gpu)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        counts = Counter(
            itertools.chain.from_iterable((map if options.jobs == 1 else pool.map)(outcome, seeds))
        )
    for name in sorted({*counts, FAILED}):
        print(f"| {name} | {counts[name]} | {counts[name] / options.count:.0%} |")
    sys.exit(counts[FAILED] > 0)
