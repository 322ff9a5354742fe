"""`T.memaccess`, through which a printed script is read back. Each word is checked, since it reaches CUDA."""

from __future__ import annotations

from typing import Any

from tvm import ir, tirx
from tvm.tirx.script.builder.ir import register_script_namespace

from ..ir import ops
from ..policy import decode
from . import accesses, warps
from .accesses import as_expr


class MemaccessNamespace:
    commit, wait = staticmethod(accesses.commit), staticmethod(accesses.wait)

    @staticmethod
    def loaded(value: Any, policy: str, exact: Any = False) -> ir.Expr:
        return ops.hinted(ops.LOAD, _value(value), decode(policy), bool(exact))

    @staticmethod
    def stored(value: Any, policy: str, exact: Any = False) -> ir.Expr:
        return ops.hinted(ops.STORE, _value(value), decode(policy), bool(exact))

    @staticmethod
    def async_copy(source: Any, in_bounds: Any, policy: str, exact: Any) -> ir.Expr:
        return ops.async_copy(_value(source), _value(in_bounds), decode(policy), bool(exact))

    @staticmethod
    def prefetch(address: ir.Expr, policy: str) -> ir.Expr:
        return ops.call(ops.PREFETCH, address, decode(policy))

    @staticmethod
    def discard(address: ir.Expr) -> ir.Expr:
        return ops.call(ops.DISCARD, address)

    @staticmethod
    def concurrent(pointer: ir.Expr, scope: str) -> ir.Expr:
        accesses.require_scope(scope, "ma.concurrent")
        return ops.call(ops.CONCURRENT, pointer, scope)

    @staticmethod
    def whole_warp() -> ir.Expr:
        return ops.call(ops.WHOLE_WARP, dtype="uint32")

    @staticmethod
    def sync_warp(mask: Any) -> Any:
        return warps.sync_warp(mask)

    @staticmethod
    def shuffle(mask: Any, value: Any, operand: Any, width: int, mode: str) -> Any:
        return warps.shuffle(_value(value), **{mode: operand}, width=width, mask=mask)

    @staticmethod
    def reduce(mask: Any, value: Any, width: int, operation: str) -> Any:
        return warps.warp_reduce(value, operation, width=width, mask=mask)

    @staticmethod
    def load_matrices(row: Any, transposed: Any) -> ir.Expr:
        return ops.load_matrices(_value(row), bool(transposed))

    @staticmethod
    def multiply(a: Any, b: Any, c: Any) -> ir.Expr:
        return ops.multiply(*map(_value, (a, b, c)))


def _value(value: Any) -> Any:
    """A vector load is printed as a slice, which is read back as a region."""
    if isinstance(value, bool | int | float):
        return tirx.const(value)
    if not hasattr(value, "region"):
        return as_expr(value)
    *outer, last = value.region
    lanes = tirx.Ramp(last.min, tirx.const(1, last.min.ty.dtype), int(last.extent))
    return tirx.BufferLoad(value.source, [*(span.min for span in outer), lanes])


register_script_namespace("memaccess", MemaccessNamespace())
