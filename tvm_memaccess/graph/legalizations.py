"""Tells what the legalisations that are registered with TVM make of a module's operators."""

from __future__ import annotations

import tvm
import tvm_ffi
from tvm import ir, relax

from ..ir.nodes import bodies_of, nodes_in

_ATTRIBUTE = "FLegalize"
_TVMS_LEVEL = 10


def is_overridden(op: ir.Op) -> bool:
    """Whether the user has registered a legalisation in place of TVM's.

    TVM does not tell an attribute's level, but refuses a second value at that level, and ignores a lower one.
    """
    if (legalize := op.get_attr(_ATTRIBUTE)) is None:
        return False
    try:
        ir.register_op_attr(op.name, _ATTRIBUTE, legalize, _TVMS_LEVEL)
    except tvm.error.InternalError:
        return False
    return True


def legalized_samples(mod: tvm.IRModule) -> tvm.IRModule:
    """One call of each kind in the module, once legalised. Models repeat their layers, so they are few."""
    samples: dict[tuple[object, ...], ir.Call] = {}
    for call in nodes_in(bodies_of(mod), ir.Call):
        if isinstance(call.op, ir.Op) and call.op.get_attr(_ATTRIBUTE) is not None:
            operands = [x.ty if isinstance(x, ir.Var | relax.Tuple) or _is_array(x) else x for x in call.args]
            samples.setdefault((call.op.name, tvm_ffi.structural_hash([call.attrs, operands], True)), call)
    builder = relax.BlockBuilder()
    for number, call in enumerate(samples.values()):
        with builder.function(f"sample{number}", private=True):
            params = [relax.Var("x", x.ty) if _is_array(x) else x for x in call.args]
            result = builder.emit(ir.Call(call.op, params, call.attrs, call.ty_args))
            builder.emit_func_output(
                result, [x for x in dict.fromkeys(nodes_in(params, ir.Var)) if not ir.is_prim_expr(x)]
            )
    return relax.transform.LegalizeOps()(builder.get())


def _is_array(operand: ir.Expr) -> bool:
    return isinstance(operand, ir.GenericConst) and getattr(operand.ty, "ndim", 0) > 0
