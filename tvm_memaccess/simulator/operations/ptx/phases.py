"""mbarriers in a block's own shared memory, and the fences and cluster barriers that go with them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir

from ....ir.tvm_ptx import Instruction
from ...compiler import Code, Compiler, Gate, operation
from ...happens_before import Path
from ...threads import Threads
from ...values import Value
from .. import clusters, mbarriers
from ..mbarriers import Mbarrier
from .registers import models, writer

Step = Callable[[Mbarrier, Threads, Any], Any]  # takes each thread's number, and may give each a result
_REFUSED = ("relaxed", "layout::v1", "phase_type::conditional")


def _pointer(compiler: Compiler, address: ir.Expr) -> Code:
    compiler.has_mbarriers = True
    return compiler.pointer(address, writes=True)


def _numbers(compiler: Compiler, operand: ir.Expr | None) -> Code:
    """Code that gives each thread's operand, or 1 if there is none."""
    if operand is None:
        return lambda threads: np.ones(threads.count, np.int64)
    value, site = compiler.value(operand), compiler.site

    def run(threads: Threads) -> Any:
        found = value(threads).spread(threads.count)
        threads.require_defined(found, "an mbarrier", site)
        return found.data[:, 0].astype(np.int64)

    return run


def _at_each(compiler: Compiler, address: ir.Expr, operand: ir.Expr | None, step: Step) -> Code:
    """Code that takes the step at each mbarrier that some threads name, and gives their results."""
    at, numbers, site = _pointer(compiler, address), _numbers(compiler, operand), compiler.site

    def run(threads: Threads) -> Value:
        given, results = numbers(threads), np.zeros(threads.count, np.uint64)
        for mbarrier, chosen in mbarriers.mbarriers_at(threads, at(threads), site):
            result = step(mbarrier, threads.where(chosen), given[chosen])
            results[chosen] = 0 if result is None else result
        return Value(results[:, None])

    return run


def _stepping(compiler: Compiler, instruction: Instruction, step: Step) -> Code:
    """Code for an instruction whose sources are an mbarrier and at most one number that matters."""
    address, *rest = (
        args[0] for name, args in instruction.operands.items() if name not in instruction.results
    )
    code = _at_each(compiler, address, rest[0] if rest else None, step)
    if not instruction.results:
        return code
    assign = writer(compiler, instruction, instruction.results[0])
    dtype = bool if "wait" in instruction.name else np.uint64
    return lambda threads: assign(threads, Value(code(threads).data.astype(dtype)))


@models("mbarrier_init", refusing=_REFUSED)
def _initialise(compiler: Compiler, instruction: Instruction) -> Code:
    site = compiler.site
    at = _pointer(compiler, instruction.operands["addr"][0])
    counts = _numbers(compiler, instruction.operands["count"][0])
    return lambda threads: mbarriers.initialise(threads, at(threads), counts(threads), site)


@models("mbarrier_inval")
def _invalidate(compiler: Compiler, instruction: Instruction) -> Code:
    at, site = _pointer(compiler, instruction.operands["addr"][0]), compiler.site
    return lambda threads: mbarriers.invalidate(threads, at(threads), site)


@models(
    *(f"mbarrier_arrive{form}" for form in ("", "_nocount", "_expect_tx")),
    *(f"mbarrier_arrive{form}_state" for form in ("", "_count", "_expect_tx")),
    refusing=_REFUSED,
)
def _arrive(compiler: Compiler, instruction: Instruction) -> Code:
    """The state that an arrival returns is the number of its phase."""
    site = compiler.site

    def arrive(mbarrier: Mbarrier, threads: Threads, numbers: Any) -> int:
        phase, total = mbarrier.phase, int(numbers.sum())
        mbarrier.release(threads)
        if instruction.has("expect_tx"):
            mbarrier.arrive(threads, site, size=total)
        else:
            mbarrier.arrive(threads, site, count=total)
        return phase

    return _stepping(compiler, instruction, arrive)


@models("mbarrier_expect_tx", "mbarrier_complete_tx")
def _count_bytes(compiler: Compiler, instruction: Instruction) -> Code:
    site, sign = compiler.site, 1 if instruction.has("expect_tx") else -1

    def count(mbarrier: Mbarrier, threads: Threads, sizes: Any) -> None:
        mbarrier.count_bytes(threads, sign * int(sizes.sum()), site)
        mbarrier.end_if_complete(site)

    return _stepping(compiler, instruction, count)


@models("cp_async_mbarrier_arrive")
def _arrive_after_copies(compiler: Compiler, instruction: Instruction) -> Code:
    site = compiler.site

    def arrive(mbarrier: Mbarrier, threads: Threads, _: Any) -> None:
        mbarrier.take_copies(threads, site)
        mbarrier.arrive(threads, site, count=threads.count if instruction.has("noinc") else 0)

    return _stepping(compiler, instruction, arrive)


@models(
    *(f"mbarrier_test_wait{form}" for form in ("", "_parity")),
    *(f"mbarrier_try_wait{form}" for form in ("", "_hint", "_parity", "_parity_no_hint")),
    refusing=_REFUSED,
)
def _test(compiler: Compiler, instruction: Instruction) -> Code:
    site = compiler.site
    return _stepping(compiler, instruction, lambda mbarrier, t, phases: mbarrier.test(t, phases, site))


@operation("tirx.cuda.mbarrier_wait", "tirx.cuda.mbarrier_wait_acquire_cluster")
def _wait(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    site = compiler.site
    address, parity = call.args
    return _at_each(compiler, address, parity, lambda mbarrier, t, phases: mbarrier.wait(t, phases, site))


@models("fence_mbarrier_init")
def _fence_initialisation(compiler: Compiler, instruction: Instruction) -> Code:
    return mbarriers.fence_initialisation


@models("fence_proxy", refusing=["alias"])
def _fence_proxies(compiler: Compiler, instruction: Instruction) -> Code:
    spaces = {"": [Path.SHARED_FENCE, Path.GLOBAL_FENCE], "global": [Path.GLOBAL_FENCE]}
    paths = spaces.get(instruction.modifiers["space"], [Path.SHARED_FENCE])
    return lambda threads: threads.launch.order.fence_proxies(np.unique(threads.actor >> 6), paths)


@models("barrier_cluster_arrive", "barrier_cluster_wait", refusing=["relaxed"])
def _cluster_barrier(compiler: Compiler, instruction: Instruction) -> Code:
    return (clusters.arrive if instruction.has("arrive") else clusters.wait)(compiler, instruction.call)
