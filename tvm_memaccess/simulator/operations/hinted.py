"""Our loads and stores with a cache policy, and prefetches and discards of L2 lines."""

import numpy as np
from tvm import ir

from ...core.policy import decode
from .. import access
from ..access import Mode
from ..compiler import Code, Compiler, operation
from ..happens_before import Reach
from ..memory import NEVER_WRITTEN
from ..threads import Threads
from ..values import numpy_type

_LINE_BYTES = 128


def _mode(text: ir.StringImm, piece: ir.Expr) -> Mode:
    policy = decode(text.value)
    reach = Reach.of(policy.scope or "gpu") if policy.order else Reach.WEAK
    return Mode(int(piece), reach, policy.order == "acquire", policy.order == "release", bool(policy.nc))


@operation("tirx.memaccess.ld")
def _load(compiler: Compiler, call: ir.Call) -> Code:
    address, policy, piece, *_ = call.args
    at, site = compiler.source(address)
    mode, dtype, lanes = _mode(policy, piece), numpy_type(call.ty.dtype), call.ty.dtype.lanes
    return lambda threads: access.load(threads, at(threads), dtype, site, mode, lanes)


@operation("tirx.memaccess.st")
def _store(compiler: Compiler, call: ir.Call) -> Code:
    address, stored, policy, piece, *_ = call.args
    at, value, site = compiler.pointer(address, writes=True), compiler.value(stored), compiler.site
    mode = _mode(policy, piece)
    return lambda threads: access.store(threads, at(threads), value(threads), site, mode)


@operation("tirx.cuda.ldg")
def _load_through_nc(compiler: Compiler, call: ir.Call) -> Code:
    at, site = compiler.source(call.args[0])
    dtype = numpy_type(call.ty.dtype)
    return lambda threads: access.load(threads, at(threads), dtype, site, Mode(cached=True))


@operation("tirx.memaccess.prefetch", "tirx.memaccess.bulk_prefetch")
def _prefetch(compiler: Compiler, call: ir.Call) -> Code:
    return compiler.pointer(call.args[0], writes=False)  # It never faults, but its index may.


@operation("tirx.memaccess.discard", "tirx.ptx.discard")
def _discard(compiler: Compiler, call: ir.Call) -> Code:
    pointer = compiler.pointer(call.args[0], writes=True)
    site = compiler.site

    def run(threads: Threads) -> None:
        at = pointer(threads)
        memory = at.memory
        keys = access.locate(threads, at, _LINE_BYTES, site, _LINE_BYTES)
        access.watch(threads, at, keys, site, access.PLAIN, memory.data[keys.ravel()])
        if memory.taint is None:
            memory.taint = np.zeros(memory.cells, np.int64)
        memory.taint[keys] = NEVER_WRITTEN

    return run
