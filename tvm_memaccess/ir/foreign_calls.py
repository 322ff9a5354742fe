"""What a call that is not ours may do to memory, judged by its name."""

import functools
import re
from enum import Enum, auto

from tvm import ir, tirx

from ..core.policy import decode
from . import ops, tvm_ptx
from .nodes import name_of, nodes_in


class Effect(Enum):
    PURE = auto()  # a function of its arguments
    REGISTERS = auto()  # touches only the registers that it is given; may differ from thread to thread
    ATOMIC = auto()
    FENCE = auto()
    TILE = auto()  # a warp loads or stores a matrix
    SYNCHRONISES = auto()  # orders or defers accesses in a way that the analysis does not model
    JUMPS = auto()
    UNKNOWN = auto()


POINTER_OPS = frozenset(
    f"tirx.{name}"
    for name in ("buffer_data", "tvm_access_ptr", "address_of", "ptr_byte_offset", "handle_add_byte_offset")
)
ALLREDUCE = "tirx.tvm_thread_allreduce"
ACTIVE_MASK = "tirx.tvm_warp_activemask"

_EXTERNAL = ("tirx.call_extern", "tirx.call_pure_extern", "tirx.cuda.func_call")
_ORDERS = frozenset(("acquire", "acq_rel", "relaxed", "volatile"))
_BY_NAME = (
    (Effect.PURE, r"tirx\.(isfinite|isinf|ctpop|assume)"),
    (Effect.TILE, r"tirx\.(tvm_(load|store)_matrix_sync|mma_store(_legacy)?|ptx_legacy\.ldmatrix)"),
    (Effect.ATOMIC, r"tirx\.(cuda\.)?atomic_\w+|atomic[A-Z]\w+"),
    (Effect.FENCE, r"tirx\.(ptx\.fence|cuda\.thread_fence)|__threadfence\w*"),
    (Effect.JUMPS, r"tirx\.(continue_loop|break_loop|thread_return)"),
    (
        Effect.REGISTERS,
        r"tirx\.(tvm_warp_\w+|tvm_thread_allreduce|tvm_fill_fragment|tvm_b?mma_sync|mma_fill(_legacy)?|undef"
        r"|ptx_legacy\.mma|cuda\.(warp_sync|warp_reduce|mov_sreg|nano_sleep|clock64))"
        r"|(tirx\.(cuda|ptx)\.)?_*(shfl|ballot|any|all|vote|match|redux|reduce)_\w*sync\w*|__syncwarp",
    ),
)
_SYNCHRONISES = re.compile(
    r"(?<![a-z])(m?bar(rier)?|(a?sync|syncthreads)|wait|cluster|nvshmem|cta_reduce|tcgen05|wgmma|exit)(?![a-z])"
)


def label_of(call: ir.Call) -> str:
    """The operation's name, or that of the outside function that it calls."""
    name = name_of(call)
    if name in _EXTERNAL and isinstance(call.args[0], ir.StringImm):
        return str(call.args[0].value)
    return name or str(getattr(call.op, "name_hint", "a function"))


def _strings_in(call: ir.Call) -> list[str]:
    return [arg.value for arg in call.args if isinstance(arg, ir.StringImm)]


def orders_memory(call: ir.Call) -> bool:
    """Whether the call is a fence, an access with an order, or a wait for the previous grid."""
    name = name_of(call) or ""
    if name in (ops.LOAD, ops.STORE):
        return bool(decode(call.args[1].value).order)
    in_ptx = name.startswith("tirx.ptx.") and not _ORDERS.isdisjoint(_strings_in(call))
    return in_ptx or effect_of(call) is Effect.FENCE or waits_for_a_grid(call)


def polls_global(stmt: tirx.Stmt) -> bool:
    """Whether a while loop has an ordered access or an atomic in global memory, as a wait does."""
    for call in nodes_in(nodes_in(stmt, tirx.While), ir.Call):
        is_global = any(tirx.is_buffer_var(x) and x.scope() == "global" for x in nodes_in(call, ir.Var))
        if is_global and (orders_memory(call) or effect_of(call) is Effect.ATOMIC):
            return True
    return False


def waits_for_a_grid(call: ir.Call) -> bool:
    """Whether the call is a dependent launch's wait. The previous kernel may write until it returns."""
    words = [name_of(call) or "", *_strings_in(call)]
    return bool(re.search(r"griddepcontrol.*wait|GridDependencySynchronize", " ".join(words), re.S))


def asks_for_nc(call: ir.Call) -> bool:
    """Whether the call is a load through .nc, even without `__restrict__`."""
    name = name_of(call) or ""
    if name == ops.LOAD:
        return bool(decode(call.args[1].value).nc)
    in_ptx = name.startswith("tirx.ptx.") and "nc" in _strings_in(call)
    return in_ptx or name in ("tirx.cuda.ldg", "tirx.s_tir.ldg32")


def effect_of(call: ir.Call) -> Effect:
    name = name_of(call)
    if op := ops.definition_of(call):  # The analysis reads its `touches` instead, if it has any.
        return Effect.UNKNOWN if op.touches else Effect.SYNCHRONISES
    if name == "tirx.cuda.func_call" and _SYNCHRONISES.search(call.args[-1].value):
        return Effect.SYNCHRONISES
    return _effect(name, label_of(call))


@functools.cache
def _effect(name: str | None, label: str) -> Effect:
    if tvm_ptx.IN_REGISTERS.fullmatch(tvm_ptx.mnemonic_of(name or "")):
        return Effect.REGISTERS
    for effect, pattern in _BY_NAME:
        if re.fullmatch(pattern, label) and name not in (None, "tirx.cuda.func_call"):
            return effect
    if _SYNCHRONISES.search(label):
        return Effect.SYNCHRONISES
    kind = ir.Op.get(name).get_attr("TCallEffectKind") if name else None
    if name is None or kind is None or int(kind) > 1:
        return Effect.UNKNOWN
    return Effect.REGISTERS if name in _EXTERNAL or name.startswith("tirx.cuda.") else Effect.PURE
