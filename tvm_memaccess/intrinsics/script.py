"""`ma.load` and `ma.store`, and the spelling in which scripts that use them are printed."""

from __future__ import annotations

from typing import Any

from tvm import ir, tirx
from tvm.tirx.script.builder.ir import register_script_namespace

from ..errors import MemaccessError
from ..policy import Direction, Policy, decode, require_legal
from . import ops


def require_global(buffer: ir.Var, direction: Direction) -> None:
    if buffer.scope() != "global":
        raise MemaccessError(
            f"Cannot hint the {direction} of {buffer.name}: it is in {buffer.scope()} memory, and only "
            "global memory is cached. Hint the global buffer that it is copied from or to."
        )


def _element(element: Any, policy: Any, direction: Direction) -> ir.TensorLoad:
    if not isinstance(element, ir.TensorLoad):
        raise MemaccessError(
            f"ma.{direction} takes one element of a buffer, such as A[i], and got {element}. "
            "For a wide access, call it in a T.vectorized loop."
        )
    require_global(element.source, direction)
    require_legal(policy, direction, element.source.name)
    return element


def load(element: Any, policy: Policy) -> Any:
    """The value of a global buffer's element, loaded with a cache policy.

    In TensorIR script: ``B[i] = ma.load(A[i], ma.STREAM) * 2``. In a ``T.vectorized`` loop it becomes
    a vector instruction wherever a plain load would.
    """
    return ops.hinted(ops.LOAD, _element(element, policy, "load"), policy)


def store(element: Any, value: Any, policy: Policy) -> Any:
    """A statement that stores `value` to a global buffer's element with a cache policy.

    In TensorIR script: ``ma.store(B[i], x * 2, ma.STREAM)``.
    """
    element = _element(element, policy, "store")
    if isinstance(value, int | float):
        value = tirx.const(value, element.ty.dtype)
    if value.ty.dtype != element.ty.dtype:
        raise MemaccessError(
            f"Cannot store {value.ty.dtype} to {element.source.name}, which holds {element.ty.dtype}. "
            f'Convert the value with T.Cast("{element.ty.dtype}", ...).'
        )
    return tirx.BufferStore(element.source, ops.hinted(ops.STORE, value, policy), element.indices)


class MemaccessNamespace:
    """`T.memaccess`, through which a printed script is read back."""

    @staticmethod
    def loaded(value: ir.Expr, policy: str) -> ir.Expr:
        return ops.hinted(ops.LOAD, value, decode(policy))

    @staticmethod
    def stored(value: Any, policy: str) -> ir.Expr:
        return ops.hinted(ops.STORE, tirx.convert(value), decode(policy))


register_script_namespace("memaccess", MemaccessNamespace())
