"""Gives some of Relax's operators a form that our rules take, in place of TVM's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import ir, relax, te, tirx, topi

from ..core.arch import Arch
from ..core.decisions import BY_A_RULE, SCHEDULE
from ..ir.build import mapped, substitute
from ..ir.nodes import HALVES, constant, name_of, nodes_in
from ..kernels.scan.forms import can_scan, running
from ..kernels.top_k import KEYED_TYPES, LAST_INDEX, TopK
from .edges import best
from .elements import is_ours, reshaped, shape_of
from .legalizations import is_overridden
from .transposed import TRANSPOSED, as_convolution, with_narrow_results

# Relax's codes for an operator that only moves or maps elements, and for one that it must not fuse.
INJECTIVE, OPAQUE = 2, 8

_SCANS = {"relax.cumsum": False, "relax.cumprod": True}  # whether it is a product
_NORMS = {f"relax.nn.{kind}_norm": getattr(topi.nn, f"{kind}_norm") for kind in ("layer", "rms")}
_WIDENED = {
    *(f"relax.{name}" for name in ("mean", "variance", "std", "nn.softmax", "nn.log_softmax")),
    *(f"relax.nn.{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in "123"),
    *(f"relax.nn.{name}" for name in ("batch_norm", "cross_entropy_with_logits", "nll_loss")),
}
_OURS = {*_SCANS, *_NORMS, *_WIDENED, *TRANSPOSED, "relax.topk", "relax.split", "relax.reshape"}


def with_our_operators(mod: tvm.IRModule, arch: Arch) -> tvm.IRModule:
    def graphs() -> dict[ir.GlobalVar, relax.Function]:
        return {name: func for name, func in mod.functions_items() if isinstance(func, relax.Function)}

    used = {name_of(call) for call in nodes_in([func.body for func in graphs().values()], ir.Call)}
    if used & _SCANS.keys():  # Our form of a scan would take quadratic time to fold.
        mod = tvm.transform.Sequential([relax.transform.FoldConstant()])(mod)
    if ours := {name for name in _OURS & used if not is_overridden(name)}:
        rewriter = _Rewriter(mod, arch, ours)
        for name, func in graphs().items():
            if is_ours(func):
                rewriter.builder_.update_func(name, rewriter.visit_expr(with_narrow_results(func)))
        mod = rewriter.builder_.get()
    return _without_packing(mod)


@relax.transform.function_pass(opt_level=0, name="memaccess.packing")
def _without_packing(func: relax.Function, *_: Any) -> relax.Function:
    """Drops the tuples that are only taken apart again, which stand between an operator and its users."""
    tuples: dict[ir.Var, Sequence[ir.Expr]] = {}
    same: dict[ir.Var, ir.Var] = {}
    for binding in nodes_in(func.body, relax.VarBinding):
        var, value = binding.var, binding.value
        if isinstance(value, relax.Tuple) and isinstance(var, relax.DataflowVar):
            tuples[var] = value.fields
        elif isinstance(value, relax.TupleGetItem) and isinstance(var, relax.DataflowVar):
            field = tuples[value.tuple_value][value.index] if value.tuple_value in tuples else None
            if isinstance(field, ir.Var):
                same[var] = same.get(field, field)

    def forwarded(binding: relax.VarBinding) -> relax.VarBinding:
        return relax.VarBinding(binding.var, substitute(binding.value, same))

    return relax.analysis.remove_all_unused(mapped(func, (relax.VarBinding, forwarded))) if same else func


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, arch: Arch, names: set[str]) -> None:
        super().__init__(mod)
        self.arch = arch
        self.names = names

    def visit_call_(self, old: ir.Call) -> ir.Expr:
        call = self.visit_expr_post_order(old)
        name = name_of(old) or ""
        if name not in self.names or not (shape := shape_of(call.args[0])):
            return call
        data, attrs = call.args[0], call.attrs
        dtype = str(data.ty.dtype.dtype)
        hint = name.rpartition(".")[2]
        if name in _NORMS and dtype == "bfloat16":
            norm = functools.partial(_NORMS[name], axis=attrs.axes, epsilon=attrs.epsilon)
            return self.builder_.call_te(_in_float32(norm), *call.args, primfunc_name_hint=hint)
        if name in _WIDENED and dtype in HALVES and getattr(attrs, "training", True):
            return self._widened(call, dtype)
        if name == "relax.reshape":
            return self._reshape(call, old, shape)
        if name == "relax.split" and _has_known_parts(old):
            return _slices(data, attrs.axis % len(shape), old.ty.fields)
        if (data.ty.vdevice and data.ty.vdevice.target.kind.name != "cuda") or 0 in map(constant, shape):
            return call
        if name in TRANSPOSED and "float" in dtype:
            return as_convolution(self.builder_, call, old.ty, TRANSPOSED[name])
        if name in _SCANS and can_scan(shape, [data.ty.dtype.dtype, old.ty.dtype.dtype], self.arch):
            settings = attrs.axis, str(old.ty.dtype.dtype), bool(attrs.exclusive), _SCANS[name]
            return self.builder_.call_te(running, data, *settings, primfunc_name_hint=hint)
        if name == "relax.topk" and dtype in KEYED_TYPES and not self.arch.emulates(dtype):
            return self._top_k(call, old.ty, shape, dtype)
        return call

    def _widened(self, call: ir.Call, dtype: str) -> ir.Expr:
        """Computes the operator in float32. In 16 bits its sum may not fit, nor even its count."""
        args = [relax.op.astype(x, "float32") if x.ty.dtype.dtype == dtype else x for x in call.args]
        wide = self.builder_.emit(ir.Call(call.op, args, call.attrs))
        if isinstance(wide.ty, relax.TensorType):
            return relax.op.astype(wide, dtype)
        return relax.Tuple([relax.op.astype(wide[i], dtype) for i in range(len(wide.ty.fields))])

    def _reshape(self, call: ir.Call, old: ir.Call, shape: list[ir.Expr]) -> ir.Expr:
        """Legalizes a symbolic reshape. TVM's divides by every size, so it neither fuses nor is a view."""
        if not (new := shape_of(old)) or not nodes_in([shape, new], ir.Var) or 0 in map(constant, shape):
            return call

        def reshape(data: te.Tensor, sizes: list[ir.Expr]) -> te.Tensor:
            return te.compute(sizes, lambda *at: data(*reshaped(at, sizes, list(data.shape))), "reshape")

        attrs = {"op_pattern": INJECTIVE}
        return self.builder_.call_te(reshape, call.args[0], new, primfunc_attrs=attrs)

    def _top_k(self, call: ir.Call, result: ir.Type, shape: list[ir.Expr], dtype: str) -> ir.Expr:
        data, attrs = call.args[0], call.attrs
        k = int(attrs.k)
        axis = attrs.axis % len(shape)
        kind = str(attrs.ret_type)
        index = str(attrs.dtype)
        largest = bool(attrs.largest)
        if not 0 < k <= (constant(shape[axis]) or k) <= LAST_INDEX or index not in ("int32", "int64"):
            return call
        if k == 1:
            pair = self.builder_.emit_te(_best, data, axis, largest, index, primfunc_name_hint="top_1")
            return pair if kind == "both" else relax.TupleGetItem(pair, int(kind == "indices"))
        if not (plan := TopK.planned(k, axis, largest, shape, self.arch)):
            return call
        args = [data]
        if plan.classes(shape[axis]):
            args.append(self.builder_.emit_te(plan.maxima, data, primfunc_name_hint="top_k_maxima"))
        func = plan.function(shape, dtype, kind != "indices", None if kind == "values" else index)
        func = func.with_attr({"op_pattern": OPAQUE, SCHEDULE: f"{BY_A_RULE} written by the top-k rule"})
        callee = self.builder_.add_func(func, "top_k")
        return relax.call_tir(callee, args, list(result.fields) if kind == "both" else result)


def _in_float32(norm: Callable[..., te.Tensor]) -> Callable[..., te.Tensor]:
    return lambda *xs: topi.cast(norm(*(topi.cast(x, "float32") for x in xs)), xs[0].dtype)


def _best(data: te.Tensor, axis: int, largest: bool, index: str) -> list[te.Tensor]:
    """The first largest or least value with its index. NaN counts as the largest."""
    value, place = best(data, [axis], True, largest, nan_wins=largest)
    if "float" in str(data.dtype) and not largest:  # A row of NaN alone has no least value but those.
        value = te.compute(value.shape, lambda *p: data(*p[:axis], place[p], *p[axis + 1 :]), "least")
    return [value, topi.cast(place, index) if index != "int64" else place]


def _has_known_parts(split: ir.Call) -> bool:
    return hasattr(split.ty, "fields") and all(hasattr(part.shape, "values") for part in split.ty.fields)


def _slices(data: ir.Expr, axis: int, parts: Sequence[relax.TensorType]) -> ir.Expr:
    start = tirx.const(0, "int64")
    slices = []
    for part in parts:
        end = start + part.shape.values[axis]
        slices.append(relax.op.strided_slice(data, [axis], [start], [end], assume_inbound=True))
        start = end
    return relax.Tuple(slices)
