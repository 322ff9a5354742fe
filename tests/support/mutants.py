"""Breaks our own output in one place at a time."""

import itertools

import tvm_ffi
from tvm import ir, tirx

import tvm_memaccess as ma
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.ir import ops
from tvm_memaccess.ir.nodes import STORAGE_SYNC, name_of
from tvm_memaccess.simulator.function import Simulator

from .compiled import copies, simulated

NOTHING = tirx.const(0)
SHUFFLES = ("tirx.tvm_warp_shuffle", "tirx.tvm_warp_shuffle_down")


def _changes(call):
    """What may be put in place of a call, by name."""
    name, args = name_of(call), list(call.args)

    def with_first(arg):
        return ir.Call(call.op, [arg, *args[1:]], ret_ty=call.ty)

    if name in (STORAGE_SYNC, ops.SYNC_NAMED):
        what = "block barrier" if name == STORAGE_SYNC else "named barrier"
        return {
            f"delete {what}": NOTHING,
            f"narrow {what}": ir.Call("tirx.cuda.warp_sync", [], ret_ty="void"),
        }
    if name == ops.PROXY_FENCE:
        return {"delete proxy fence": NOTHING}
    if name == ops.MBARRIER and args[1].value in ("wait", "expect"):
        changed = ir.Call(
            call.op, [*args[:2], args[2] ^ (1 if args[1].value == "wait" else 16)], ret_ty=call.ty
        )
        return {f"delete mbarrier {args[1].value}": NOTHING, f"change mbarrier {args[1].value}": changed}
    if name == ops.MBARRIER and args[1].value == "init":
        return {"raise arrival count": ir.Call(call.op, [*args[:2], args[2] + 1], ret_ty=call.ty)}
    if name == ops.MBARRIER and args[1].value != "inval":
        return {"delete mbarrier arrival": NOTHING}
    if name == ops.WGMMA_STEP:
        later = ir.Call(call.op, [args[0], args[1] + 1], ret_ty=call.ty)
        return (
            {"raise wgmma wait": later}
            if args[0].value == "wait"
            else {f"delete wgmma {args[0].value}": NOTHING}
        )
    if name == ops.WAIT:
        return {"raise wait count": with_first(args[0] + 1)}
    if name == ops.SYNC_WARP or name in SHUFFLES:
        shrunk = with_first(args[0] & (args[0] - tirx.const(1, "uint32")))  # less its lowest lane
        return (
            {"shrink shuffle mask": shrunk}
            if name in SHUFFLES
            else {"delete warp barrier": NOTHING, "shrink barrier mask": shrunk}
        )
    return {}


def mutants(func, arch="sm_90", **options):
    """Yields (name, module in its final form). The number in a name counts such mutants along the kernel."""
    mod = simulated(func, cuda_target(arch), ma.Options(**options))[0]
    kernel, counts = mod["main_kernel"], {}
    for place, call in enumerate(_calls(kernel.body)):
        for name, replacement in _changes(call).items():
            mutant = mod.clone()
            mutant["main_kernel"] = kernel.with_body(_replaced(kernel.body, place, replacement))
            counts[name] = counts.get(name, 0) + 1
            yield f"{name} {counts[name]}", mutant


def _calls(body):
    found = []
    tvm_ffi.structural_mutate(
        body, (ir.Call, lambda call, mutator: found.append(call) or mutator.default_mutate(call))
    )
    return found


def _replaced(body, place, replacement):
    places = itertools.count()
    swap = (
        ir.Call,
        lambda call, mutator: replacement if next(places) == place else mutator.default_mutate(call),
    )
    return tvm_ffi.structural_mutate(body, swap)


def verdict(mutant, launches):
    """The kind of fault that the simulator finds in one of the launches, or None."""
    simulator = Simulator(mutant)
    for args in launches:
        try:
            simulator.run("main", copies(args))
        except ma.SimulationError as error:
            return error.kind
    return None
