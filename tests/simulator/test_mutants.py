"""The simulator must catch each mutant of our output, or the mutant must be listed with its reason.

A survivor is no evidence that its barrier may go: other inputs may need it.
"""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.workloads import dlight_kernels
from benchmarks.workloads.products import Matmul
from tests.cases import CASES, launches
from tests.passes.pipeline import test_pipelines, test_tensor_cores
from tests.passes.sync import test_barriers, test_rings
from tests.passes.warp import test_reductions, test_shuffles
from tests.support.compiled import arguments, kernel
from tests.support.hopper import TWO_SMS
from tests.support.mutants import mutants, verdict
from tvm_memaccess.core.choices import KEY, Choice
from tvm_memaccess.runtime.program import entry_of


def of_case(case):
    func, runs = case.build(), []
    for inputs, outputs in launches(case):
        missing = outputs[len(inputs) + len(outputs) - len(entry_of(func).params) :]
        runs.append(inputs + [np.zeros_like(output) for output in missing])
    return func, runs, {"arch": case.arch}


def of_kernel(func, **options):
    return func, [arguments(func, n) for n in (5, 0, 16)], options


def of_workload(work):
    inputs = work.inputs(np)
    return work.func, [[*inputs, np.zeros(work.reference(*inputs).shape, inputs[0].dtype)]], {"rules": False}


def of_matmul(work):
    return work.func, [[*work.inputs(np), np.zeros((1, work.m, work.n), work.dtype)]], {}


def of_wgmma(work):
    func = work.func.with_attr(KEY, Choice(tile=17).encode())
    return func, of_matmul(work)[1], {"arch": "sm_90a", "device": replace(TWO_SMS, sm_count=1)}


def of_ring(route):
    return test_rings.two_roles(test_rings.ROUTES[route]), [[test_rings.ROWS, test_rings.ROWS * 0]], {}


def of_wmma():
    args = [np.ones((64, 256), "float16"), np.ones((16, 256), "float16"), np.zeros(1024, "float32")]
    return test_tensor_cores.wmma_matmul(), [args], {}


# name: () -> (function, the arguments of each launch, options)
SUBJECTS = {
    **{f"case {c.name}": lambda c=c: of_case(c) for c in CASES if c.scheduled},
    **{f"hazard: {n}": lambda n=n: of_kernel(test_barriers.build(n), **test_barriers.ALONE) for n in test_barriers.KERNELS},
    **{f"shuffle: {n}": lambda s=s: of_kernel(kernel(s[0], **s[1])) for n, s in test_shuffles.SHUFFLED.items()},
    **{f"pipeline: {n}": lambda p=p: of_kernel(p[0]()) for n, p in test_pipelines.PIPELINED.items()},
    **{f"teams: {n}": lambda t=t: of_kernel(kernel(*t[:2], shared=1024)) for n, t in test_reductions.TEAMS.items()},
    **{
        f"reduction: {n}": lambda n=n: of_kernel(test_reductions.build(n)[0])
        for n in ("in a loop", "rows of two warps", "100 threads", "in some sub-warp rows")
    },
    "softmax": lambda: of_workload(dlight_kernels.softmax(2, 512)),
    "wmma": of_wmma,
    "bulk copies": lambda: of_kernel(test_pipelines.in_bulk()),
    "a ring by cp.async": lambda: of_ring("cp.async"),
    "a ring by TMA": lambda: of_ring("TMA"),
    # Four tiles of four trips each lap both rings: that of 2 results, and that of 10 operands.
    "wgmma": lambda: of_wgmma(Matmul(256, 32, 256)),
    "wgmma after cp.async": lambda: of_wgmma(Matmul(256, 32, 196)),
    "mma": lambda: of_matmul(Matmul(64, 64, 448)),
}  # fmt: skip

FAILED_PROOF, USERS, EQUIVALENT = "a failed proof", "the user's barrier", "an equivalent program"


def both(barrier, reason):
    return {f"delete {barrier}": reason, f"narrow {barrier}": reason}


# subject: {mutant: why it survives}
SURVIVORS = {
    "hazard: index of a store is read": both("block barrier 2", FAILED_PROOF),  # The index is data.
    # The loop's own vote is a block barrier, and comes right before.
    "hazard: divergent loop": both("named barrier 1", EQUIVALENT),
    "hazard: tree reduction": both("block barrier 2", FAILED_PROOF),  # `step` changes in a while loop.
    "hazard: user's barrier, arguments may alias": both("block barrier 1", USERS),
    # Only the last tile lies in stage 0 when it is read, and the loop's barrier has ordered that one.
    "pipeline: last tile read afterwards": both("block barrier 2", FAILED_PROOF),
    # It follows the proxy fence, which here has no earlier store of another thread to order.
    "bulk copies": both("block barrier 1", EQUIVALENT),
    # The thread that makes the mbarriers also copies, and has another proxy fence before each copy.
    "a ring by TMA": {"delete proxy fence 1": EQUIVALENT},
    # It follows the wait for a free stage of results. Each lane has waited for itself before it stores,
    # and the commit's own warp barrier keeps the arrival after all their waits.
    "wgmma": {"delete warp barrier 3": EQUIVALENT},
    "wgmma after cp.async": {"delete warp barrier 3": EQUIVALENT},
}


@pytest.mark.parametrize("name", SUBJECTS)
def test_every_mutant_is_caught_or_explained(name):
    func, runs, options = SUBJECTS[name]()
    alive = [label for label, mutant in mutants(func, **options) if not verdict(mutant, runs)]
    assert alive == list(SURVIVORS.get(name, {}))
