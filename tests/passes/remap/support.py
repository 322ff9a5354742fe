"""Small kernels with many blocks, and what remapping makes of them."""

import textwrap

import numpy as np

import tvm_memaccess as ma
from tests.fuzz_remap import assert_same_bits, in_the_simulator
from tests.support import compiled
from tests.support.streams import TINY

SIZE = 8192


def grid(body, blocks=16, threads=64, dtype="float32", noalias=True, align=64, factor=None):
    """A kernel over `A[SIZE]`, `n` and `B[SIZE]`, with `b`, `t` and the thread's place in the grid, `i`."""
    notes = {"memaccess.coarsen": f'{{"version": 1, "factor": {factor}}}'} if factor else {}
    buffer = f'T.Buffer(({SIZE},), "{dtype}", align={align})'
    return compiled.parse(f"""
@T.prim_func(s_tir=True)
def main(A: {buffer}, n: T.int32, B: {buffer}):
    T.func_attr({{"tirx.noalias": {noalias}}})
    for b in T.thread_binding({blocks}, "blockIdx.x", annotations={notes}):
        for t in T.thread_binding({threads}, "threadIdx.x"):
            i = T.meta_var(b * {threads} + t)
{textwrap.indent(textwrap.dedent(body).strip(), " " * 12)}
""")


def decisions(func, **options):
    report = ma.explain(func, compiled.TARGET, options=ma.Options(device=TINY, **options))
    return [decision for decision in report.decisions if decision.lever == "remap"]


def applied(func, **options):
    return {decision.code for decision in decisions(func, **options) if decision.applied}


def refusal(func, subject):
    return next(d.code for d in decisions(func) if d.subject == subject and not d.applied)


def ptx(func, **options):
    return compiled.ptx(func, device=TINY, **options)


def assert_keeps_meaning(func, n=5):
    """Remapped, it is free of faults and gives the bits that its source gives in lockstep."""
    data = np.random.default_rng(0)
    a, b = (data.integers(0, 100, SIZE).astype(str(func.params[0].dtype)) for _ in "ab")
    results, _ = in_the_simulator(func, [a, n, b], ma.Options(device=TINY))
    assert_same_bits(results, compiled.meaning(func, [a, n, b]))
