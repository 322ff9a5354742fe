"""Runs generated kernels against their lockstep meaning, and counts the rewrites: python -m tests.fuzz"""

import argparse
import itertools
import random
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import tvm_memaccess as ma
from tvm_memaccess.simulator.function import Simulator

from .support.compiled import TARGET, assert_same, copies, meaning, parse, simulated
from .support.generator import Writer, random_kernel
from .support.obstacles import ObstacleWriter

# name: whether a decision and the script show it
REWRITES = {
    "shuffles": lambda d, _: d.code == "shuffled" and d.subject.startswith("S"),
    "round trip forwarded": lambda d, _: (d.lever, d.code) == ("shuffle", "forwarded"),
    "cp.async round trip forwarded": lambda d, script: d.code == "forwarded" and "cp.async" in script,
    "warp scope in registers": lambda d, _: d.applied and d.lever == "shuffle" and d.subject.startswith("W"),
    "warp_stage": lambda d, _: d.code == "warp-staged",
    "reduction": lambda d, _: d.code == "reduced",
    "reduction's result forwarded": lambda d, _: (d.lever, d.code) == ("reduction", "forwarded"),
    "pipeline": lambda d, _: d.code == "pipelined",
    "pipeline through registers": lambda d, _: d.code == "pipelined" and "through registers" in d.message,
    "pipeline of bulk copies": lambda d, _: d.code == "pipelined" and "bulk copies" in d.message,
    "warp barrier": lambda d, _: d.applied and "__syncwarp" in d.message,
    "named barrier": lambda d, _: d.applied and "named barrier" in d.message,
    "user's barrier narrowed or removed": lambda d, _: d.applied and d.subject == "the user's barrier",
    "script's own copies": lambda d, _: d.applied and d.subject.startswith("copy of"),
    "blocks merged": lambda d, _: d.code == "merged",
    "bank conflicts removed": lambda d, _: d.code in ("padded", "swizzled"),
    "cache hint": lambda d, _: d.applied and d.code == "hinted",
}
_SHARED = "shuffled", "pipelined", "reduced"
AROUND_OBSTACLES = {
    "stretch set apart": lambda d, _: d.code == "set-apart",
    "rewritten around a jump": lambda d, script: (
        d.code in _SHARED and re.search("break|continue|return", script)
    ),
    "rewritten around a wait": lambda d, script: d.code in _SHARED and "acquire" in script,
}
ILL_DEFINED, BY_HAND = "left out: the source has a fault", "left out: it is synchronised by hand"


def judge(kernel):
    """Raises unless our output is free of faults and keeps the source's meaning. Returns what happened."""
    func = parse(kernel.script)
    try:
        wanted = meaning(func, kernel.args)
    except ma.SimulationError:
        return {ILL_DEFINED}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            mod, decisions = simulated(func, TARGET, None)
        except ma.MemaccessError as error:
            if "leave early" in str(error):
                return {BY_HAND}
            raise
    if any(decision.code in ("hand-synchronised", "early-exit") for decision in decisions):
        return {BY_HAND}
    messages = [str(w.message) for w in warned if w.category is ma.MemaccessWarning]
    assert [text for text in messages if "only the barriers that you wrote" not in text] == [], messages
    try:
        Simulator(mod).run("main", results := copies(kernel.args))
    except ma.RaceError as error:  # A stretch has stock TVM's barriers, which may be too few.
        if any(d.code == "set-apart" and error.buffer in d.subject.split(", ") for d in decisions):
            return {BY_HAND}
        raise
    assert_same(results, wanted)
    known = REWRITES | AROUND_OBSTACLES
    return {name for name, shows in known.items() if any(shows(d, kernel.script) for d in decisions)}


def _judge_seed(seed):
    try:
        return judge(random_kernel(random.Random(seed), ObstacleWriter if seed % 4 == 3 else Writer))
    except Exception as error:
        print(f"seed {seed}: {type(error).__name__}: {str(error)[:600]}", flush=True)
        return {"FAILED"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(_judge_seed, range(options.first, options.first + options.count))
        counts = Counter(itertools.chain.from_iterable(outcomes))
    for name in (*REWRITES, *AROUND_OBSTACLES, ILL_DEFINED, BY_HAND, "FAILED"):
        print(f"| {name} | {counts[name]} | {counts[name] / options.count:.0%} |")
    sys.exit(counts["FAILED"] > 0)


if __name__ == "__main__":
    main()
