"""Warp barriers, named barriers, mbarriers and proxy fences."""

from tvm import ir, tirx

from ...core.arch import Feature
from ..ptx import SHARED, bare, helper
from .definition import Operands, Touch, define, expression, flag, nothing, one_of

_MBARRIER_STEPS = {
    "init": "mbarrier.init.shared::cta.b64 [%0], %1;",
    "inval": "mbarrier.inval.shared::cta.b64 [%0];",
    "expect": "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
    "arrive": "mbarrier.arrive.shared::cta.b64 _, [%0];",
    "arrive_at": "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
    "mbarrier.arrive.shared::cluster.b64 _, [remote]; }",
    "copies": "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];",
    "wait": "{ .reg .pred done; "
    "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }",
}


def _barrier_sync(o: Operands) -> ir.Expr:
    line = 'asm volatile("barrier.sync %0, %1;" :: "r"(number), "r"(threads) : "memory");'
    return helper("barrier.sync", [], "void {}(int number, int threads)", [line])(o.number, o.threads)


def _mbarrier(o: Operands) -> ir.Expr:
    inputs = f'{SHARED.format("mbarrier")}, "r"(operand)'
    line = f'asm volatile("{_MBARRIER_STEPS[o.step]}" :: {inputs} : "memory");'
    function = helper("mbarrier", [o.step], "void {}(volatile void* mbarrier, int operand)", [line])
    return function(o.mbarrier, o.operand)


SYNC_WARP = define(
    "sync_warp",
    operands={"mask": expression},
    touches=nothing,
    ptx=lambda o: tirx.call_extern("void", "__syncwarp", o.mask),
    needs=Feature.CUDA,
    in_scripts=True,
)
SYNC_NAMED = define(
    "sync_named",
    operands={"number": expression, "threads": expression},
    touches=None,
    ptx=_barrier_sync,
    sass={"barrier.sync": r"\bBAR\S*"},
)
# The operand of "init" is a phase's arrival count, and that of "wait" is the phase's parity. "expect" arrives
# with the bytes to come, "arrive_at" arrives in the block of that rank, and "copies" arrives once the
# thread's cp.async have landed. Only "init" and "inval" are not atomic, and need barriers around them.
MBARRIER = define(
    "mbarrier",
    operands={"mbarrier": expression, "step": one_of(*_MBARRIER_STEPS), "operand": expression},
    touches=lambda o: [Touch("write" if o.step in ("init", "inval") else "read", o.mbarrier, 8)],
    ptx=_mbarrier,
    needs=Feature.BULK_COPY,
)
# Without a state space, the fence also waits for the thread's global stores.
PROXY_FENCE = define(
    "proxy_fence",
    operands={"only_shared": flag},
    touches=nothing,
    ptx=lambda o: bare("fence.proxy.async.shared::cta" if o.only_shared else "fence.proxy.async"),
    needs=Feature.BULK_COPY,
)
