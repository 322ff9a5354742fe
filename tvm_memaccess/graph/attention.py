"""Finds attention in a Relax function, whole or spelled out, and gives it one fused function.

The casts, scales, reshapes, transposes and repeats around it become part of its indices, so none is computed.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, s_tir, tirx

from ..compute.axes import simplified, stride_of
from ..compute.computation import HINTS, Formula, equal, unsuited
from ..compute.plans import with_estimate
from ..core.arch import Arch
from ..core.decisions import BY_A_RULE, SCHEDULE, Refusal
from ..ir.arithmetic import LOG2_E
from ..ir.build import mapped, sequence, substitute
from ..ir.nodes import HALVES, NOALIAS, constant, loads_in, name_of, nodes_in
from ..kernels.attention.cost import attention_nanos
from ..kernels.attention.kernel import attention
from ..kernels.attention.problem import HIDDEN, RAW, Attention, AttentionAxes, new_axes
from ..kernels.flattening import flattened, index_type
from .edges import band_of
from .elements import RESHAPES, Elements, broadcast, flat_index, is_ours, permutation, reshaped, shape_of
from .masks import PackedMasks, is_worth_packing, scalars_in
from .operators import OPAQUE
from .scores import (
    Band,
    data_mask,
    in_float32,
    intersection,
    number_in,
    rounded_if_masked,
    with_band,
    without_factor,
)
from .tf32 import MATMULS, kinds_in_tf32

DECLINED = "memaccess.attention"  # a module's attribute: lines for the report
# The attribute of a PrimFunc that computes attention, with its "scale" and whether it is "causal". It takes
# queries, keys, values and perhaps a mask to add, each as (sequence, head, place, column). It gives the
# output, and perhaps the logarithm of each row's sum. Both are 0 for a row with every key masked.
ATTENTION = "memaccess.attention_of"
_WHOLE = "relax.nn.attention", "relax.nn.attention_bias"
_MATMUL, _SOFTMAX = "relax.matmul", "relax.nn.softmax"
_HARMLESS = "", "relax.astype", "relax.broadcast_to", *RESHAPES  # never named as the reason for a refusal


def with_fused_attention(mod: tvm.IRModule, arch: Arch, may_use_rings: bool) -> tvm.IRModule:
    builder = relax.BlockBuilder(mod)
    declined: list[str] = []

    def fused(func: relax.Function) -> relax.Function:
        blocks = {
            block: _Block(block, func, mod, builder, arch, may_use_rings, declined).fused()
            for block in nodes_in(func.body, relax.BindingBlock)
        }
        return mapped(func, (relax.BindingBlock, lambda block: blocks.get(block, block)))

    for name, func in mod.functions_items():
        calls = nodes_in(func.body, ir.Call) if is_ours(func) else []
        if any(name_of(call) in (*_WHOLE, _SOFTMAX) or _settings_of(call, mod) for call in calls):
            builder.update_func(name, relax.analysis.remove_all_unused(fused(func)))
    mod = relax.transform.Normalize()(builder.get())
    return mod.with_attr(DECLINED, "\n".join(dict.fromkeys(declined))) if declined else mod


def _settings_of(call: ir.Expr, mod: tvm.IRModule) -> Any:
    """The `ATTENTION` attribute of the PrimFunc that `call` calls, or None."""
    return mod[call.args[0]].attrs.get(ATTENTION) if name_of(call) == "relax.call_tir" else None


def as_function(params: list[ir.Var], stmts: list[tirx.Stmt]) -> tirx.PrimFunc:
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", sequence(stmts)))
    schedule = f"{BY_A_RULE} written by the attention rule"
    notes = {NOALIAS: True, "s_tir": True, "op_pattern": OPAQUE, SCHEDULE: schedule}
    return s_tir.renew_defs(tirx.PrimFunc(params, root).with_attr(notes))


@dataclass
class _Found:
    """A matched attention, with int64 indices. `index` is where an output element lies in its tensor."""

    elements: Elements
    axes: AttentionAxes
    widths: tuple[ir.Expr, ir.Expr]
    operands: list[ir.Expr]
    score: ir.Expr
    index: list[ir.Expr]
    band: Band = (None, None)
    is_safe: bool = False
    log_sum: ir.Var | None = None


class _Block:
    def __init__(
        self,
        block: relax.BindingBlock,
        func: relax.Function,
        mod: tvm.IRModule,
        builder: relax.BlockBuilder,
        arch: Arch,
        may_use_rings: bool,
        declined: list[str],
    ) -> None:
        self.block = block
        self.mod = mod
        self.builder = builder
        self.arch = arch
        self.may_use_rings = may_use_rings
        self.declined = declined
        self.written: list[tuple[list[Any], ir.GlobalVar]] = []
        self.masks = PackedMasks(builder, isinstance(block, relax.DataflowBlock))
        self.made_by = {b.var: b.value for b in block.bindings if isinstance(b, relax.VarBinding)}
        self.users: dict[ir.Var, list[ir.Var]] = defaultdict(list)
        for binding in nodes_in(func.body, relax.VarBinding, relax.MatchCast):
            for var in set(nodes_in(binding.value, ir.Var)):
                self.users[var].append(binding.var)

    def fused(self) -> relax.BindingBlock:
        replacements: dict[ir.Var, list[relax.VarBinding]] = {}
        before: dict[ir.Var, list[relax.VarBinding]] = {}
        for var, call in self.made_by.items():
            try:
                if _settings_of(call, self.mod):
                    replacements |= self._replace_marked(var, call)
                elif name_of(call) in _WHOLE:
                    replacements |= self._replace(self._match_operator(call), var)
                elif found := self._match_spelled_out(var, call):
                    replacements |= self._replace(found, var)
            except Refusal as why:
                line = f"unfused-attention {var.name} keeps its scores in memory: {why.message}"
                self.declined.append(line)
            before[var], self.masks.bindings = self.masks.bindings, []
        bindings = []
        for old in self.block.bindings:
            bindings += [*before.get(old.var, ()), *replacements.get(old.var, [old])]
        return type(self.block)(bindings) if replacements else self.block

    def _replace(self, found: _Found, var: ir.Var) -> dict[ir.Var, list[relax.VarBinding]]:
        result = self._absorb_users(found, var)
        return {result: [relax.VarBinding(result, self._call(found, result))]}

    def _elements(self, sizes: list[ir.Expr]) -> tuple[AttentionAxes, Elements]:
        axes = new_axes("int64")
        return axes, Elements(self.mod, self.made_by, dict(zip(axes, sizes, strict=False)))

    def _replace_marked(self, var: ir.Var, call: ir.Call) -> dict[ir.Var, list[relax.VarBinding]]:
        """The new bindings, by the variable whose binding they replace, for a call marked `ATTENTION`."""
        settings = _settings_of(call, self.mod)
        tensors = [arg for arg in call.args[1].fields if not ir.is_prim_expr(arg)]
        shapes: Any = list(map(shape_of, tensors))
        (sequences, heads, queries, width), (_, shared, keys, value_width) = shapes[0], shapes[2]
        axes, elements = self._elements([sequences, heads, queries, keys])
        sequence_, head, query, key, column = axes
        of_keys = [sequence_, head // (heads // shared), key, column]
        places = [sequence_, head, query, column], of_keys, of_keys
        score = RAW * float(settings["scale"])
        for mask in tensors[3:]:
            score += _bias(elements, mask, axes)
        band = None, keys * 0 if settings["causal"] else None
        operands = list(map(elements.load, tensors, places))
        found = _Found(elements, axes, (width, value_width), operands, score, places[0], band, is_safe=True)
        if isinstance(var.ty, relax.TensorType):
            return self._replace(found, var)
        output, found.log_sum = sorted(self.users[var], key=lambda item: self.made_by[item].index)
        result = self._absorb_users(found, output)
        both = relax.DataflowVar("attention", relax.TupleType([result.ty, found.log_sum.ty]))
        items = {x: [relax.VarBinding(x, both[i])] for i, x in enumerate((result, found.log_sum))}
        return items | {var: [relax.VarBinding(var, call), relax.VarBinding(both, self._call(found, result))]}

    def _match_operator(self, call: ir.Call) -> _Found:
        shapes: Any = list(map(shape_of, call.args))
        if None in shapes or not constant(shapes[0][2]) or not constant(shapes[1][2]):
            raise unsuited("its shapes or its number of heads are not known")
        (sequences, queries, heads, width), (_, keys, shared, value_width) = shapes[0], shapes[2]
        axes, elements = self._elements([sequences, heads, queries, keys])
        sequence_, head, query, key, column = axes
        of_keys = [sequence_, key, head // (heads // shared), column]
        places = [sequence_, query, head, column], of_keys, of_keys
        operands = list(map(elements.load, call.args, places))
        scale = call.attrs.scale
        score = RAW * (float(scale.value) if scale is not None else (constant(width) or 1) ** -0.5)
        if len(call.args) > 3:
            score += _bias(elements, call.args[3], axes)
        band = band_of(call, queries, keys)
        return _Found(elements, axes, (width, value_width), operands, score, places[0], band)

    def _match_spelled_out(self, var: ir.Var, call: ir.Expr) -> _Found | None:
        """Matches `softmax(q @ k) @ v`, with `call` as the second matmul. None if it is no attention."""
        if name_of(call) != _MATMUL or (way := self._way_to(call.args[0], _SOFTMAX)) is None:
            return None
        shapes: Any = [shape_of(x) for x in (var, *call.args)]
        if None in shapes or min(map(len, shapes)) < 2:
            raise unsuited("its shapes are not known")
        *outer, queries, value_width = shapes[0]
        heads = outer[-1] if outer and constant(outer[-1]) else tirx.const(1, "int64")
        sequences = math.prod(outer[:-1] if outer and constant(outer[-1]) else outer, start=heads * 0 + 1)
        axes, elements = self._elements([sequences, heads, queries, shapes[1][-1]])
        batch = reshaped(axes[:2], [sequences, heads], outer)

        def factor(product: ir.Call, side: int, batch: list[ir.Expr], *at: ir.Expr) -> ir.Expr:
            if len(shape := shape_of(product.args[side]) or ()) < 2:
                raise unsuited("an operand of a matmul is no matrix")
            return elements.load(product.args[side], [*broadcast(shape[:-2], batch), *at])

        def loads_from(expr: ir.Expr, name: str) -> list[ir.TensorLoad]:
            loads = (x for x in loads_in(expr) if name_of(elements.producer(x)) == name)
            is_same = functools.partial(equal, within=elements.axes)  # A lone query's index is 0.
            return [x for x in loads if all(map(is_same, x.indices[-2:], (axes.query, axes.key)))]

        weight, extra = without_factor(elements.traced(factor(call, 0, batch, axes.query, axes.key)))
        may_be_zeroed = isinstance(weight, tirx.Select) and number_in(weight.true_value) == 0
        is_safe = may_be_zeroed and bool(loads_from(weight.false_value, _SOFTMAX))
        if is_safe:
            test = weight.condition
            weight = without_factor(weight.false_value)[0]
        if extra != 1 or not isinstance(weight, ir.TensorLoad) or not loads_from(weight, _SOFTMAX):
            culprit = next((name for name in way if name not in _HARMLESS), "its layout")
            raise unsuited(f"{culprit} stands between its softmax and its second matmul")
        softmax = elements.producer(weight)
        if int(softmax.attrs.axis) % len(weight.indices) != len(weight.indices) - 1:
            raise unsuited("its softmax is not over the keys")
        entry = elements.load(softmax.args[0], list(weight.indices))
        if is_safe and not _tests_for_no_key(elements, test, entry):
            raise unsuited("relax.where stands between its softmax and its second matmul")
        score = elements.traced(entry)
        products = loads_from(score, _MATMUL)
        is_one_product = products and all(tvm_ffi.structural_equal(x, products[0]) for x in products)
        if not is_one_product or {axes.query, axes.key} & set(nodes_in(products[0].indices[:-2], ir.Var)):
            loads = loads_in(score)
            others = [x for x in loads if self._way_to(elements.tensors[x.source], _MATMUL) is not None]
            if not others:
                return None
            blocker = name_of(elements.producer(others[0]))
            raise unsuited(f"{blocker} stands between its first matmul and its softmax")

        def as_raw(load: ir.TensorLoad) -> ir.Expr:
            return RAW.astype(load.ty.dtype) if tvm_ffi.structural_equal(load, products[0]) else load

        first = elements.producer(products[0])
        first_batch = list(products[0].indices[:-2])
        score = mapped(score, (ir.TensorLoad, as_raw))
        q = factor(first, 0, first_batch, axes.query, axes.column)
        k = factor(first, 1, first_batch, axes.column, axes.key)
        v = factor(call, 1, batch, axes.key, axes.column)
        widths = first.args[0].ty.shape.values[-1], value_width
        index = [*batch, axes.query, axes.column]
        return _Found(elements, axes, widths, [q, k, v], score, index, is_safe=is_safe)

    def _way_to(self, tensor: ir.Expr, wanted: str, depth: int = 12) -> list[str] | None:
        """The operators on the way back from a tensor to the one wanted, if no matmul comes first."""
        call = self.made_by.get(tensor) if isinstance(tensor, ir.Var) else None
        if call is None or not depth or name_of(call) in (wanted, _MATMUL):
            return [] if name_of(call) == wanted else None
        ways = (self._way_to(var, wanted, depth - 1) for var in nodes_in(call, ir.Var))
        return next(([name_of(call) or "", *way] for way in ways if way is not None), None)

    def _absorb_users(self, found: _Found, var: ir.Var) -> ir.Var:
        """Follows the result through reshapes, transposes and casts that keep its columns adjacent.

        Returns the last such tensor, which the kernel writes directly, and sets `found.index` for it.
        """
        while isinstance(var, relax.DataflowVar) and len(self.users[var]) == 1:
            (user,) = self.users[var]
            if user not in self.made_by:
                break
            old_shape, new_shape = shape_of(var), shape_of(user)
            if old_shape is None or new_shape is None:
                break
            call = self.made_by[user]
            is_cast = name_of(call) == "relax.astype" and user.ty.dtype.dtype in (*HALVES, "float32")
            if name_of(call) in RESHAPES:
                index = reshaped(found.index, old_shape, new_shape)
            elif name_of(call) == "relax.permute_dims":
                index = [found.index[axis] for axis in permutation(call, len(found.index))]
            elif is_cast or isinstance(call, ir.Var):
                index = found.index
            else:
                break
            known = found.elements.axes | {found.axes.column: found.widths[1]}
            index = [simplified(i, known) for i in index]
            if stride_of(simplified(flat_index(index, new_shape), known), found.axes.column) != 1:
                break
            var = user
            found.index = index
        return var

    def _call(self, found: _Found, result: ir.Var) -> ir.Expr:
        if not all(map(constant, found.widths)):
            raise unsuited("the width of its heads is symbolic")
        elements, axes = found.elements, found.axes
        sequences, heads, queries, keys = elements.axes.values()
        q, k, v, factor = _earliest_operands(found)
        score = in_float32(substitute(found.score, {RAW: RAW * factor}))
        score, band = with_band(score, axes, equal(queries, keys))
        band = intersection(band, found.band)
        mask, hidden = [], HIDDEN
        may_pack = is_worth_packing(elements.axes, self.arch.device)
        if may_pack and (packed := data_mask(score, band, axes, elements.axes)):
            score, band, _, hidden = packed
            mask = self.masks.loads(packed, elements, axes)
        score = mapped(score, (tirx.Mul, _with_one_factor))
        if nodes_in(score, ir.TensorLoad, tirx.Select):
            score = rounded_if_masked(score, found.score)
        bare, scale = without_factor(score)
        unit = LOG2_E
        if not hidden.same_as(HIDDEN):
            hidden = rounded_if_masked(mapped(hidden, (tirx.Mul, _with_one_factor)), found.score)
        elif bare.same_as(RAW) and scale > 0:
            score = RAW
            unit *= scale
        output = tirx.decl_buffer(shape_of(result), result.ty.dtype.dtype, "output", layout=None)
        inputs = list(dict.fromkeys(load.source for load in loads_in([q, k, v, score, *mask])))
        outputs = [output]
        if found.log_sum is not None:
            outputs.append(tirx.decl_buffer(shape_of(found.log_sum), "float32", "log_sum", layout=None))
        bounds = [n for n in band if n is not None]
        used = [*elements.axes.values(), *bounds, score, q, k, v]
        scalars = scalars_in(used, [*inputs, *outputs], [*axes, RAW])
        domain = elements.axes | {axes.column: tirx.max(*found.widths)}
        formulas = [Formula(output[tuple(found.index)], x, domain, {}, True) for x in (q, k, v, score, *mask)]
        formulas += [Formula(x[axes[:3]], RAW, domain, {}, True) for x in outputs[1:]]
        index = index_type([*inputs, output], [replace(formulas[0], reduced=dict(list(domain.items())[:3]))])
        formulas, views = flattened(formulas, [*inputs, *outputs], index)
        new = AttentionAxes(*formulas[0].axes)
        count = 4 + len(mask)
        q, k, v, score, *mask = (
            substitute(f.value, dict(zip(f.axes, new, strict=True))) for f in formulas[:count]
        )
        log_sums = (substitute(f.target, dict(zip(f.axes, new, strict=True))) for f in formulas[count:])
        sequences, queries, keys = (n.astype(index) for n in (sequences, queries, keys))
        low, high = (None if n is None else tirx.max(tirx.min(n, keys), -queries).astype(index) for n in band)
        problem = Attention(
            axes=new,
            sequences=sequences,
            heads=int(heads),
            group=_group([k, v], new, int(heads)),
            widths=(int(found.widths[0]), int(found.widths[1])),
            queries=queries,
            keys=keys,
            usual_keys=keys,
            q=q,
            k=k,
            v=v,
            output=formulas[0].target,
            score=score,
            unit=unit,
            log_sum=next(log_sums, None),
            log_unit=1 / LOG2_E,
            empty=0 if found.is_safe else None,
            band=(low, high),
            hidden=hidden,
            kept=mask[0] if mask else None,
            reach=tuple(mask[1:]),
            may_use_tf32=MATMULS in kinds_in_tf32(self.mod),
        )
        params = [*inputs, *scalars, *outputs]
        stmts = [tirx.DeclBuffer(view, data=buffer.data) for buffer, view in views.items()]
        callee = self._callee(problem, params, stmts)
        types = result.ty if found.log_sum is None else [result.ty, found.log_sum.ty]
        return relax.call_tir(callee, [*(elements.tensors[buffer] for buffer in inputs), *scalars], types)

    def _callee(self, problem: Attention, params: list[ir.Var], stmts: list[tirx.Stmt]) -> ir.GlobalVar:
        """The problem's PrimFunc. Models repeat their layers, so equal problems share one."""
        fields = (getattr(problem, each.name) for each in dataclasses.fields(problem))
        key = [params, stmts, *(x for x in fields if x is not problem.known)]
        for known, callee in self.written:
            if tvm_ffi.structural_equal(known, key, map_free_vars=True):
                return callee
        func = as_function(params, [*stmts, attention(problem, self.arch, self.may_use_rings)])
        func = with_estimate(
            func, *attention_nanos(problem, self.arch.device, self.mod.get_attr(HINTS) or {})
        )
        callee = self.builder.add_func(func, "attention")
        self.written.append((key, callee))
        return callee


def _bias(elements: Elements, mask: ir.Expr, axes: AttentionAxes) -> ir.Expr:
    """What the mask adds to a score."""
    return elements.traced(elements.load(mask, broadcast(mask.ty.shape.values, axes[:4]))).astype("float32")


def _with_one_factor(product: tirx.Mul) -> ir.Expr:
    bare, factor = without_factor(product)
    return RAW * factor if bare.same_as(RAW) else product


def _earliest_operands(found: _Found) -> tuple[ir.TensorLoad, ir.TensorLoad, ir.TensorLoad, float]:
    """Loads of Q, K and V from their earliest sources of one type, and the factor still to apply to q . k."""
    q, k, v = found.operands
    sources = [
        _sources(found.elements, q, found.axes.column, found.widths[0], may_scale=True),
        _sources(found.elements, k, found.axes.column, found.widths[0], may_scale=True),
        _sources(found.elements, v, found.axes.column, found.widths[1], may_scale=False),
    ]
    for dtype in (*HALVES, "float32", q.ty.dtype):
        usable = [[(load, scale) for load, scale in each if load.ty.dtype == dtype] for each in sources]
        if all(usable):
            (q, q_scale), (k, k_scale), (v, _) = (each[-1] for each in usable)
            return q, k, v, q_scale * k_scale
    raise unsuited("its queries, keys and values differ in type")


def _sources(
    elements: Elements, load: ir.TensorLoad, column: ir.Var, width: ir.Expr, may_scale: bool
) -> list[tuple[ir.TensorLoad, float]]:
    """Follows Q, K or V back through views, widening casts and scales.

    Returns each tensor that could be loaded instead, with the scale still to apply.
    """
    scale = 1.0
    found = [(load, scale)]
    known = elements.axes | {column: width}
    elements = elements.over(known)
    while isinstance(step := elements.one_step(load), ir.Expr):
        is_narrowing = isinstance(step, tirx.Cast) and step.ty.dtype.bits <= step.value.ty.dtype.bits
        load, factor = without_factor(elements.traced(step, lambda x: bool(nodes_in(x.indices, ir.Var))))
        if is_narrowing or not isinstance(load, ir.TensorLoad) or (factor != 1 and not may_scale):
            break
        scale *= factor
        if stride_of(simplified(flat_index(load.indices, load.source.shape), known), column) == 1:
            found.append((load, scale))
    return found


def _group(operands: list[ir.Expr], axes: AttentionAxes, heads: int) -> int:
    """How many adjacent heads read the same keys and values."""
    outer, inner = (ir.Var(name, axes.head.ty) for name in ("outer", "inner"))
    for group in (n for n in range(heads, 1, -1) if heads % n == 0):
        known = {outer: outer * 0 + heads // group, inner: inner * 0 + group}
        head = outer * group + inner
        indices = [simplified(substitute(x.indices[0], {axes.head: head}), known) for x in operands]
        if inner not in set(nodes_in(indices, ir.Var)):
            return group
    return 1


def _tests_for_no_key(elements: Elements, test: ir.Expr, entry: ir.TensorLoad) -> bool:
    """Whether the test holds exactly if the softmax's whole row is minus infinity, as PyTorch spells that."""
    loads = loads_in(test)
    call = elements.producer(loads[0]) if len(loads) == 1 else None
    if call is None or name_of(call) != "relax.max" or not call.attrs.keepdims:
        return False
    rank = len(entry.indices)
    if [int(axis) % rank for axis in call.attrs.axis or ()] != [rank - 1]:
        return False
    if not all(map(equal, loads[0].indices[:-1], entry.indices[:-1])):
        return False
    reduced = elements.load(call.args[0], list(entry.indices))
    flag = elements.traced(reduced, stops=lambda x: x.source.same_as(entry.source))

    def outcome(is_masked: bool) -> list[int | None]:
        def decided(node: tirx.EQ | tirx.NE) -> ir.Expr:
            is_test = tvm_ffi.structural_equal(node.a, entry) and number_in(node.b) == -math.inf
            return tirx.const(is_masked == isinstance(node, tirx.EQ)) if is_test else node

        value = tvm.sym.Analyzer().simplify(mapped(flag, ((tirx.EQ, tirx.NE), decided)))
        holds = tvm.sym.Analyzer().simplify(mapped(test, (ir.TensorLoad, lambda _: value)))
        return [constant(value), constant(holds)]

    return outcome(True) == [0, 1] and outcome(False) == [1, 0]
