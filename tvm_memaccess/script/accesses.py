"""The script intrinsics that touch memory: loads, stores, asynchronous copies, L2 control and fences."""

from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder.ir import add_to_parent

from ..core.arch import ASYNC_BYTES
from ..core.errors import MemaccessError
from ..core.policy import SCOPES, Policy, Use, for_copy, require_legal
from ..ir import ops
from ..ir.build import ramp
from ..ir.ops.definition import expression

_WIDTHS = (1, 2, 4, 8, 16)
_PLAIN = Policy()


def _element(element: Any, call: str) -> ir.TensorLoad:
    if not isinstance(element, ir.TensorLoad):
        raise MemaccessError(
            f"ma.{call} takes one element of a buffer, such as A[i], and got {element}. "
            "For a wide access, pass width= in bytes, or call it in a T.vectorized loop."
        )
    return element


def _hinted(element: Any, policy: Any, use: Use) -> ir.TensorLoad:
    buffer = _element(element, use).source
    require_legal(policy, use, buffer.name, buffer.scope())
    return element


def _widened(element: ir.TensorLoad, width: Any, allowed: tuple[int, ...] = _WIDTHS) -> ir.TensorLoad:
    """The `width` bytes that start at the element."""
    buffer, size = element.source, element.ty.dtype.itemsize
    if type(width) is not int or width not in allowed or width % size or buffer.dtype.bits < 8:
        fitting = sorted(n for n in allowed if n % size == 0)
        raise MemaccessError(
            f"Cannot move {width!r} bytes of {buffer.name} in one instruction: for {element.ty.dtype}, "
            f"width must be one of {fitting}."
        )
    *outer, last = element.indices
    if width == size:
        return element
    if element.ty.dtype.lanes > 1:
        raise MemaccessError(f"The element of {buffer.name} is a vector already, so width must be {size}.")
    return tirx.BufferLoad(buffer, [*outer, ramp(last, width // size)])


def _condition(when: Any, buffer: ir.Var) -> ir.Expr:
    condition = expression(when)
    if not ir.is_prim_expr(condition) or condition.ty.dtype != "bool":
        raise MemaccessError(f"The `when` of an access to {buffer.name} must be a condition, such as i < n.")
    return condition


def _like(value: Any, element: ir.TensorLoad, verb: str) -> ir.Expr:
    """`value` in the element's type. A scalar is repeated to fill a vector."""
    dtype = element.ty.dtype
    value = tirx.const(value, dtype.with_lanes(1)) if isinstance(value, int | float) else expression(value)
    if getattr(getattr(value, "ty", None), "dtype", None) not in (dtype, dtype.with_lanes(1)):
        given = value.ty.dtype if ir.is_prim_expr(value) else type(value).__name__
        raise MemaccessError(
            f"Cannot {verb.format(given)} {element.source.name}, where it takes {dtype}. "
            f'Convert the value with T.Cast("{dtype}", ...).'
        )
    return value if value.ty.dtype == dtype else tirx.Broadcast(value, dtype.lanes)


def load(
    element: Any, policy: Policy = _PLAIN, *, width: int | None = None, when: Any = None, otherwise: Any = 0
) -> ir.Expr:
    """The value of an element of a global or shared buffer: ``B[i] = ma.load(A[i], ma.STREAM) * 2``.

    In a ``T.vectorized`` loop it becomes a vector instruction wherever a plain load would.

    Args:
        width: Load this many bytes from the element on, as a vector. That is one instruction, or
            compilation raises because the address may be misaligned.
        when: Load only where this holds. Elsewhere the result is `otherwise`.
    """
    element = _hinted(element, policy, "load")
    element = element if width is None else _widened(element, width)
    value = ops.hinted(ops.LOAD, element, policy, exact=width is not None)
    if when is None:
        return value
    return tirx.if_then_else(_condition(when, element.source), value, _like(otherwise, element, "put {} for"))


def store(
    element: Any, value: Any, policy: Policy = _PLAIN, *, width: int | None = None, when: Any = None
) -> tirx.Stmt | None:
    """A statement that stores to an element of a global or shared buffer: ``ma.store(B[i], x, ma.STREAM)``.

    Args:
        width: Store this many bytes from the element on, in one instruction as for `ma.load`. By default,
            the size of `value` if that is a vector. A scalar is repeated to fill it.
        when: Compute and store the value only where this holds.
    """
    element = _hinted(element, policy, "store")
    if width is None and ir.is_prim_expr(value) and value.ty.dtype.lanes > element.ty.dtype.lanes:
        width = value.ty.dtype.itemsize
    element = element if width is None else _widened(element, width)
    marked = ops.hinted(ops.STORE, _like(value, element, "store {} to"), policy, exact=width is not None)
    return _guarded(when, element.source, tirx.BufferStore(element.source, marked, element.indices))


def _guarded(when: Any, buffer: ir.Var, store: tirx.BufferStore) -> tirx.Stmt | None:
    if when is None:
        return store
    branch = tirx.IfThenElse(_condition(when, buffer), store, None)
    # The script parser adds a store that a call returns, but no other statement.
    return add_to_parent(branch) if IRBuilder.is_in_scope() else branch


def copy_async(
    to: Any,
    source: Any,
    policy: Policy = _PLAIN,
    *,
    width: int | None = None,
    when: Any = None,
    zero_fill: bool = False,
) -> tirx.Stmt | None:
    """A statement that starts a `cp.async` from a global element to a shared one.

    The bytes may be read once `ma.commit` has closed the copy's group and `ma.wait` has seen it land.
    The barrier that other threads then need is placed for you.

    Args:
        width: 4, 8 or 16 bytes. By default, one element.
        when: Copy only where this holds. Elsewhere the old bytes stay, or with `zero_fill` become zeros.
    """
    to, source = _element(to, "copy_async"), _element(source, "copy_async")
    start = f"Cannot copy {source.source.name} to {to.source.name} asynchronously"
    if source.source.scope() != "global" or not to.source.scope().startswith("shared"):
        raise MemaccessError(
            f"{start}: cp.async goes from global to shared memory. Use ma.load and ma.store."
        )
    if to.ty.dtype != source.ty.dtype:
        raise MemaccessError(f"{start}: it cannot convert {source.ty.dtype} to {to.ty.dtype}. Use one type.")
    policy = for_copy(policy) if isinstance(policy, Policy) else policy
    require_legal(policy, "copy", source.source.name)
    width = source.ty.dtype.itemsize if width is None else width
    to, source = (_widened(end, width, ASYNC_BYTES) for end in (to, source))
    if policy.cache == "cg" and width != 16:
        raise MemaccessError(f"{start}: only a copy of 16 bytes can bypass L1. Pass width=16, or drop .cg.")
    if zero_fill and when is None:
        raise MemaccessError(f"{start}: zero_fill is for where `when` fails. Give `when` too.")
    in_bounds = _condition(when if zero_fill else True, source.source)
    stmt = tirx.BufferStore(to.source, ops.call(ops.ASYNC_COPY, source, in_bounds, policy, True), to.indices)
    return _guarded(None if zero_fill else when, source.source, stmt)


def commit() -> ir.Expr:
    """A statement that closes the calling thread's group of copies. An empty group counts too."""
    return ops.call(ops.COMMIT)


def wait(pending: int = 0) -> ir.Expr:
    """A statement that waits until at most `pending` of the calling thread's latest groups are in flight."""
    count = pending.value if isinstance(pending, tirx.IntImm) else pending
    if type(count) is not int or count < 0:
        raise MemaccessError(f"ma.wait({pending}): the count must be a constant of at least 0.")
    return ops.call(ops.WAIT, count)


def next_stage(stage: ir.Expr | int, stages: int) -> ir.Expr:
    """The stage after `stage` in a ring of `stages`, with no division: ``s = ma.next_stage(s, 3)``."""
    if type(stages) is not int or stages < 1:
        raise MemaccessError(f"ma.next_stage: stages must be a constant of at least 1, and is {stages}.")
    stage = tirx.const(stage) if isinstance(stage, int) else stage
    return tirx.Select(stage < stages - 1, stage + 1, tirx.const(0, stage.ty.dtype))


def _in_global(element: Any, call: str) -> ir.Expr:
    buffer = _element(element, call).source
    if buffer.scope() != "global":
        raise MemaccessError(f"Cannot {call} {buffer.name}: it is in {buffer.scope()} memory, and not in L2.")
    return tirx.address_of(element)


def prefetch(element: Any, policy: Policy = _PLAIN) -> ir.Expr:
    """A statement that starts to bring a global element's line into L2. `ma.KEEP` asks that it stay."""
    address = _in_global(element, "prefetch")
    require_legal(policy, "prefetch", element.source.name)
    return ops.call(ops.PREFETCH, address, policy)


def discard(element: Any) -> ir.Expr:
    """A statement that lets L2 drop the 128 bytes from a global element on, without writing them back.

    Their values become undefined. The address must be a multiple of 128, so declare the buffer `align=128`.
    """
    return ops.call(ops.DISCARD, _in_global(element, "discard"))


def require_scope(scope: Any, call: str) -> None:
    if not isinstance(scope, str) or scope not in SCOPES:
        raise MemaccessError(f"{call}: scope must be one of {list(SCOPES)}, and is {scope!r}.")


def fence(scope: str = "gpu", order: str = "acq_rel") -> ir.Expr:
    """A statement that orders the calling thread's accesses, as the threads in `scope` see them.

    Args:
        scope: "cta", "cluster", "gpu" or "sys".
        order: "acq_rel", or "sc" for one order of all such fences.
    """
    require_scope(scope, "ma.fence")
    if order not in ("acq_rel", "sc"):
        raise MemaccessError(f'ma.fence: order must be "acq_rel" or "sc", and is {order!r}.')
    return T.ptx[f"fence.{order}.{scope}"]()
