"""Takes hints off accesses: where the target lacks them, and for the comparison with stock TVM."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..decisions import Refusal
from ..errors import MemaccessError
from ..intrinsics import ops
from .context import Context


def fall_back(context: Context, subject: str, message: str) -> None:
    """A speed hint that the target lacks is reported, or in strict mode refused."""
    if context.options.strict:
        raise MemaccessError(
            f"Cannot hint the {subject}: {message}. Drop the hint, or pass Options(strict=False)."
        )
    context.declined("hint", subject, Refusal("architecture", message))


def without_hints(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.with_body(unmarked(func.body, ops.LOAD, ops.STORE))


def unmarked(node: Any, *markers: str) -> Any:
    return tvm_ffi.structural_map(node, (ir.Call, lambda c: c.args[0] if ops.name_of(c) in markers else c))
