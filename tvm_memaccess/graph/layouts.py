"""Keeps the images between convolutions with their channels last (NHWC).

Tensor cores take runs of channels. With channels first, a convolution must copy its input before it starts,
and a small image has no aligned vectors. So images that pass from one convolution to the next change their
layout, together with the element-wise work and the pooling between them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import ir, relax, tirx

from ..compute.computation import Formula
from ..compute.reducers import Pair
from ..ir.build import mapped
from ..ir.nodes import HALVES, calls_in, constant, loads_in, name_of, nodes_in
from ..kernels.reading import read_formulas
from ..kernels.writing import function_of
from .elements import formulas_of, is_ours, permutation, shape_of
from .tf32 import CONVOLUTIONS, kinds_in_tf32

_CONVOLUTION, _CONCAT = "relax.nn.conv2d", "relax.concat"
_CALL = "relax.call_tir"
_POOLS = "relax.nn.max_pool2d", "relax.nn.avg_pool2d"
_ELEMENTWISE = {
    *(f"relax.{name}" for name in (*dir(relax.op.unary), *dir(relax.op.binary), "astype", "where")),
    *(f"relax.nn.{name}" for name in ("relu", "leakyrelu", "gelu", "gelu_tanh", "silu", "softplus")),
}
_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_VECTOR = 8  # channels in 16 bytes
_TRANSPOSE_COST = 2  # where a convolution gains 1 for each image that it reads or writes with channels last


def with_channels_last(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, func in mod.functions_items():
        if not is_ours(func) or not calls_in(func.body, _CONVOLUTION):
            continue
        blocks = nodes_in(func.body, relax.DataflowBlock)
        if chosen := {var: call for block in blocks for var, call in _chosen(block, mod).items()}:
            rewriter = _Rewriter(mod, chosen)
            rewriter.builder_.update_func(name, relax.analysis.remove_all_unused(rewriter.visit_expr(func)))
            mod = rewriter.builder_.get()
    return mod


def _operands(call: ir.Call) -> list[ir.Expr]:
    """The call's operands that share its result's layout."""
    args = getattr(call.args[0], "fields", call.args) if name_of(call) == _CONCAT else call.args
    if name_of(call) == _CALL:
        return [x for x in call.args[1].fields if len(shape_of(x) or ()) == 4]
    return [x for x in args if not ir.is_prim_expr(x)]


def _convolves(value: ir.Expr, mod: tvm.IRModule) -> bool:
    """Whether it is a convolution for tensor cores, with channels first."""
    if name_of(value) != _CONVOLUTION or not all(map(shape_of, (*value.args, value))):
        return False
    attrs = value.attrs
    layouts = tuple(map(str, (attrs.data_layout, attrs.kernel_layout, attrs.out_layout)))
    dtype = value.args[0].ty.dtype.dtype
    is_narrow = dtype in HALVES or (dtype == "float32" and CONVOLUTIONS in kinds_in_tf32(mod))
    return layouts == ("NCHW", "OIHW", "NCHW") and attrs.groups == 1 and is_narrow


def _keeps_axes(formula: Formula) -> bool:
    """Whether it makes an image, and reads each image along an axis only by its own index along that axis."""
    axes = list(formula.target.indices)
    images = (load for load in loads_in(formula.value) if len(load.indices) == 4)
    indices = (pair for load in images for pair in zip(load.indices, axes, strict=False))
    others = (formula.axes.keys() & set(nodes_in(index, ir.Var)) - {axis} for index, axis in indices)
    return len(axes) == 4 and not any(others)


def _follows(value: ir.Expr, mod: tvm.IRModule) -> bool:
    """Whether the operator can work in the layout of its operands."""
    if formulas := formulas_of(value, mod):
        return all(_keeps_axes(formula) and not isinstance(formula.combine, Pair) for formula in formulas)
    name = name_of(value)
    is_pool = name in _POOLS and str(value.attrs.layout) == str(value.attrs.out_layout) == "NCHW"
    is_known = is_pool or name in _ELEMENTWISE or name == _CONCAT
    return is_known and all(shape_of(x) is not None for x in (*_operands(value), value))


def _needs_transposing(tensor: ir.Expr) -> bool:
    """Whether its elements have another order in memory once its channels are last."""
    channels, *pixels = (constant(n) for n in [1, 1, 1, *(shape_of(tensor) or ())][-3:])
    return channels != 1 and pixels != [1, 1]


def _chosen(block: relax.DataflowBlock, mod: tvm.IRModule) -> dict[ir.Var, ir.Call]:
    """The images that are to have their channels last, each with the call that makes it.

    Operators that follow their operands join images into a region, which has one layout. It changes if more
    convolutions gain from that than images have to be transposed on their way in or out.
    """
    region: dict[ir.Var, ir.Var] = {}
    made_by: dict[ir.Var, ir.Call] = {}
    gains: Counter[ir.Var] = Counter()
    entering: Counter[ir.Var] = Counter()  # how many of an image's operands must be transposed
    leaving: set[ir.Var] = set()  # the images that are also needed with their channels first
    convolved: set[ir.Var] = set()

    def root(var: ir.Var) -> ir.Var:
        while not region[var].same_as(var):
            var = region[var]
        return var

    for binding in block.bindings:
        var, value = binding.var, binding.value
        used = {x for x in nodes_in(value, ir.Var) if x in region}
        is_plain = type(binding) is relax.VarBinding
        if is_plain and _convolves(value, mod):
            image, weights = value.args
            if image in used:  # With channels first in its input, it gains nothing.
                convolved.add(image)
                gains.update([image, var])
            leaving |= used & {weights}
            if (constant(value.ty.shape.values[1]) or 1) % _VECTOR:
                continue
        elif is_plain and used and _follows(value, mod):
            entering[var] = sum(x not in used and _needs_transposing(x) for x in _operands(value))
            region |= dict.fromkeys(map(root, used), var)
        else:
            leaving |= used
            continue
        region[var] = var
        made_by[var] = value
        if not isinstance(var, relax.DataflowVar):
            leaving.add(var)
    balance: Counter[ir.Var] = Counter()
    for var in region:
        transposes = entering[var] + int(var in leaving and _needs_transposing(var))
        balance[root(var)] += gains[var] - _TRANSPOSE_COST * transposes
    read = set(map(root, convolved))
    return {var: call for var, call in made_by.items() if balance[root(var)] > 0 and root(var) in read}


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    """Each chosen image is made with its channels last, and transposed back for any user that needs that."""

    def __init__(self, mod: tvm.IRModule, chosen: dict[ir.Var, ir.Call]) -> None:
        super().__init__(mod)
        self.mod = mod
        self.vars = {call: var for var, call in chosen.items()}
        self.last: dict[ir.Var, ir.Var] = {}  # each chosen image with its channels last

    def visit_call_(self, old: ir.Call) -> ir.Expr:
        if _convolves(old, self.mod) and old.args[0] in self.last:
            layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI", "out_layout": "NHWC"}
            made = relax.op.nn.conv2d(*map(self._last, old.args), **_settings(old) | layouts)
        elif old not in self.vars:
            return self.visit_expr_post_order(old)
        elif name_of(old) == _CONVOLUTION:
            made = self._permuted(self.builder_.emit(self.visit_expr_post_order(old)), _TO_LAST)
        elif name_of(old) == _CALL:
            made = self._by_formulas(old)
        elif name_of(old) in _POOLS:
            pool = getattr(relax.op.nn, old.op.name.rpartition(".")[2])
            made = pool(self._last(old.args[0]), **_settings(old) | {"layout": "NHWC", "out_layout": "NHWC"})
        elif name_of(old) == _CONCAT:
            made = relax.op.concat(list(map(self._last, _operands(old))), _TO_FIRST[int(old.attrs.axis or 0)])
        else:
            made = ir.Call(old.op, [x if ir.is_prim_expr(x) else self._last(x) for x in old.args], old.attrs)
        image = self.builder_.emit(made)
        if old in self.vars:
            self.last[self.vars[old]] = image
        return self._permuted(image, _TO_FIRST)

    def _by_formulas(self, call: ir.Call) -> ir.Expr:
        """Rewrites a `call_tir` for a result, and any chosen operands, with their channels last."""
        func = self.mod[call.args[0]]
        args = list(call.args[1].fields)
        images = [param for param, arg in zip(func.params, args, strict=False) if arg in self.last]
        func = _with_images_last(func, [*images, func.params[-1], *func.body.block.alloc_buffers])
        kind = relax.TensorType(_nhwc_order(call.ty.shape.values), call.ty.dtype.dtype)
        args = [self.last[arg] if arg in self.last else self.visit_expr(arg) for arg in args]
        return relax.call_tir(self.builder_.add_func(func, f"{call.args[0].name_hint}_nhwc"), args, kind)

    def _last(self, tensor: ir.Expr) -> ir.Expr:
        if tensor in self.last:
            return self.last[tensor]
        tensor = self.visit_expr(tensor)
        source: Any = self.builder_.lookup_binding(tensor) if isinstance(tensor, ir.Var) else None
        if name_of(source) == "relax.permute_dims" and permutation(source, tensor.ty.ndim) == _TO_FIRST:
            return source.args[0]
        return self.builder_.emit(self._permuted(tensor, _TO_LAST)) if tensor.ty.ndim else tensor

    @staticmethod
    def _permuted(tensor: ir.Expr, order: list[int]) -> ir.Expr:
        """Transposes the tensor. Where no element moves it reshapes instead, which is only a view."""
        shape = [1] * (4 - tensor.ty.ndim) + list(tensor.ty.shape.values)
        long = [axis for axis in order if constant(shape[axis]) != 1]
        if long == sorted(long):
            return relax.op.reshape(tensor, [shape[axis] for axis in order])
        image = tensor if tensor.ty.ndim == 4 else relax.op.reshape(tensor, shape)
        return relax.op.permute_dims(image, order)


def _nhwc_order(axes: Sequence[ir.Expr]) -> list[ir.Expr]:
    return [axes[axis] for axis in _TO_LAST]


def _with_images_last(func: tirx.PrimFunc, images: list[ir.Var]) -> tirx.PrimFunc:
    """The function of formulas, with the channels of these buffers last, and its loops in that order."""
    new = {x: tirx.decl_buffer(_nhwc_order(x.shape), x.dtype, x.name, layout=None) for x in images}

    def moved(load: ir.TensorLoad) -> ir.Expr:
        return new[load.source][tuple(_nhwc_order(load.indices))] if load.source in new else load

    formulas = []
    for formula in read_formulas(func):
        target, value = mapped([formula.target, formula.value], (ir.TensorLoad, moved))
        formulas.append(replace(formula, target=target, value=value))
    params = [new.get(param, param) for param in func.params]
    return function_of(params, formulas).with_attr(dict(func.attrs))


def _settings(call: ir.Call) -> dict[str, Any]:
    names = "strides", "padding", "dilation", "groups", "out_dtype"
    of_pools = "pool_size", "ceil_mode", "count_include_pad"
    return {name: getattr(call.attrs, name) for name in names + of_pools if hasattr(call.attrs, name)}
