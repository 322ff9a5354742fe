"""Changes the parameters of a module's PrimFuncs, together with the calls of them."""

from collections.abc import Callable, Mapping

import tvm
from tvm import ir, relax, tirx

from ..ir.nodes import name_of

Arguments = Callable[[ir.Call], list[ir.Expr]]  # the new ones, for a `call_tir` of the old function


def with_signatures(
    mod: tvm.IRModule,
    changed: Mapping[ir.GlobalVar, tuple[tirx.PrimFunc, Arguments]],
    params: Callable[[relax.Function], list[ir.Var]],
) -> tvm.IRModule:
    """The module with each changed PrimFunc under its old name, and with `params` of each Relax function."""
    kept = {name: func for name, func in mod.functions_items() if name not in changed}
    builder = relax.BlockBuilder(tvm.IRModule(kept, attrs=mod.attrs, global_infos=mod.global_infos))
    callees = {name: builder.add_func(func, name.name_hint) for name, (func, _) in changed.items()}

    @relax.expr_functor.mutator
    class Callers(relax.PyExprMutator):
        def visit_call_(self, call: ir.Call) -> ir.Expr:
            if name_of(call) != "relax.call_tir" or call.args[0] not in changed:
                return self.visit_expr_post_order(call)
            args = relax.Tuple(list(map(self.visit_expr, changed[call.args[0]][1](call))))
            return ir.Call(call.op, [callees[call.args[0]], args], call.attrs, call.ty_args)

    for name, func in kept.items():
        if isinstance(func, relax.Function):
            func = Callers().visit_expr(func)
            func = relax.Function(params(func), func.body, func.ret_ty, func.is_pure, func.attrs)
            builder.update_func(name, func)
    return builder.get()
