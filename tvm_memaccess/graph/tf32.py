"""Lets some of Relax's operators use TF32, and not others, as PyTorch's two flags do."""

from collections.abc import Collection

import tvm
from tvm import ir, relax, s_tir

from ..compute.computation import TF32
from ..core.options import module_options
from ..ir.build import block_like, mapped
from ..ir.nodes import name_of
from .legalizations import with_legalizers

CONVOLUTIONS, MATMULS = "convolutions", "matmuls"  # Attention goes with the second.
_OPERATORS = {
    CONVOLUTIONS: [f"relax.nn.conv{rank}d{kind}" for rank in "123" for kind in ("", "_transpose")],
    MATMULS: ["relax.matmul"],
}


def kinds_in_tf32(mod: tvm.IRModule) -> Collection[str]:
    """All under `Options(tf32=True)`, and otherwise those in the module's attribute `TF32`."""
    return list(_OPERATORS) if module_options(mod).tf32 else list(map(str, mod.get_attr(TF32) or ()))


def with_tf32_marked(mod: tvm.IRModule) -> tvm.IRModule:
    """Legalises the operators that may use TF32, and annotates their sums. Fusion keeps that."""
    return with_legalizers(mod, {op: _marked for kind in kinds_in_tf32(mod) for op in _OPERATORS[kind]})


def _marked(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    if all(x.ty.dtype.dtype != "float32" for x in call.args):
        return call
    legalized = call.op.get_attr("FLegalize")(builder, call)
    if name_of(legalized) == "relax.call_tir":
        name = legalized.args[0]
        builder.update_func(name, mapped(builder.get()[name], (s_tir.SBlock, _annotated)))
    return legalized


def _annotated(block: s_tir.SBlock) -> s_tir.SBlock:
    return block if block.init is None else block_like(block, annotations={**block.annotations, TF32: True})
