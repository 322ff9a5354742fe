"""Puts legalisations of ours in place of TVM's, and tells what the registered ones make of a module."""

from collections.abc import Callable, Mapping

import tvm
import tvm_ffi
from tvm import ir, relax

from ..ir.nodes import bodies_of, name_of, nodes_in
from .elements import is_ours, shape_of

Legalizer = Callable[[relax.BlockBuilder, ir.Call], ir.Expr]  # It may return the call as it is.

_ATTRIBUTE = "FLegalize"
_TVMS_LEVEL = 10


def with_legalizers(mod: tvm.IRModule, legalizers: Mapping[str, Legalizer]) -> tvm.IRModule:
    """Applies them to the calls whose shapes are known, unless the user has a legalisation of their own."""
    graphs = {name: func for name, func in mod.functions_items() if is_ours(func)}
    used = {name: set(map(name_of, nodes_in(func.body, ir.Call))) for name, func in graphs.items()}
    ours = {
        op: legalizers[op] for op in legalizers.keys() & set().union(*used.values()) if not is_overridden(op)
    }

    @relax.expr_functor.mutator
    class Mutator(relax.PyExprMutator):
        def visit_call_(self, old: ir.Call) -> ir.Expr:
            call = self.visit_expr_post_order(old)
            legalize = ours.get(name_of(old) or "")
            tensors = (x for x in (old, *old.args) if isinstance(x.ty, relax.TensorType))
            if legalize is None or any(shape_of(x) is None for x in tensors):
                return call
            return legalize(self.builder_, self.builder_.normalize(call))

    if not ours:
        return mod
    mutator = Mutator(mod)
    for name in (name for name in graphs if not used[name].isdisjoint(ours)):
        mutator.builder_.update_func(name, mutator.visit_expr(graphs[name]))
    return mutator.builder_.get()


def is_overridden(op: str) -> bool:
    """Whether the user has registered a legalisation in place of TVM's.

    TVM does not tell an attribute's level, but refuses a second value at that level, and ignores a lower one.
    """
    if (legalize := ir.Op.get(op).get_attr(_ATTRIBUTE)) is None:
        return False
    try:
        ir.register_op_attr(op, _ATTRIBUTE, legalize, _TVMS_LEVEL)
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
