"""Finds attention in a Relax function, whole or spelled out, and gives it one fused function.

The casts, scales, reshapes, transposes and repeats around it become part of its indices, so none is computed.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, s_tir, tirx

from ..core.arch import Arch
from ..core.decisions import BY_A_RULE, SCHEDULE, Refusal
from ..ir.arithmetic import LOG2_E
from ..ir.build import mapped, sequence, substitute
from ..ir.nodes import NOALIAS, constant, loads_in, name_of, nodes_in
from ..kernels.attention.kernel import attention
from ..kernels.attention.problem import RAW, Attention, Axes, new_axes
from ..kernels.axes import simplified, stride_of
from ..kernels.computation import Formula, equal, unsuited
from ..kernels.flattening import flattened, index_type
from ..kernels.matmul.match import HALVES
from .edges import band_of
from .elements import RESHAPES, Elements, broadcast, flat_index, is_ours, permutation, reshaped, shape_of
from .operators import OPAQUE
from .scores import Band, in_float32, number_in, rounded_if_masked, with_band, without_factor

DECLINED = "memaccess.attention"  # a module's attribute: lines for the report
# The attribute of a PrimFunc that computes attention, with its "scale" and whether it is "causal". It takes
# queries, keys, values and perhaps a mask to add, each as (sequence, head, place, column). It gives the
# output, and perhaps the logarithm of each row's sum. Both are 0 for a row with every key masked.
ATTENTION = "memaccess.attention_of"
_WHOLE = "relax.nn.attention", "relax.nn.attention_bias"
_MATMUL, _SOFTMAX = "relax.matmul", "relax.nn.softmax"


def with_fused_attention(mod: tvm.IRModule, arch: Arch, may_use_rings: bool) -> tvm.IRModule:
    builder, declined = relax.BlockBuilder(mod), list[str]()
    for name, func in mod.functions_items():
        calls = nodes_in(func.body, ir.Call) if is_ours(func) else ()
        if any(name_of(call) in (*_WHOLE, _SOFTMAX) or _settings_of(call, mod) for call in calls):
            blocks = {
                b: _Block(b, func, mod, builder, arch, may_use_rings, declined).fused()
                for b in nodes_in(func.body, relax.BindingBlock)
            }
            builder.update_func(
                name,
                relax.analysis.remove_all_unused(
                    mapped(func, (relax.BindingBlock, lambda b, blocks=blocks: blocks.get(b, b)))
                ),
            )
    mod = relax.transform.Normalize()(builder.get())
    return mod.with_attr(DECLINED, "\n".join(dict.fromkeys(declined))) if declined else mod


def _settings_of(call: Any, mod: tvm.IRModule) -> Any:
    """The attribute `ATTENTION` of the function that it calls, if any."""
    return mod[call.args[0]].attrs.get(ATTENTION) if name_of(call) == "relax.call_tir" else None


def as_function(params: list[ir.Var], stmts: list[tirx.Stmt]) -> tirx.PrimFunc:
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", sequence(stmts)))
    notes = {
        NOALIAS: True,
        "s_tir": True,
        "op_pattern": OPAQUE,
        SCHEDULE: f"{BY_A_RULE} written by the attention rule",
    }
    return s_tir.renew_defs(tirx.PrimFunc(params, root).with_attr(notes))


@dataclass
class _Found:
    """An attention over Relax's tensors, with int64 indices. `index` is that of an element of `result`."""

    elements: Elements
    axes: Axes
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
        block: Any,
        func: relax.Function,
        mod: tvm.IRModule,
        builder: relax.BlockBuilder,
        arch: Arch,
        may_use_rings: bool,
        declined: list[str],
    ) -> None:
        self.block, self.builder, self.arch, self.may_use_rings, self.declined = (
            block,
            builder,
            arch,
            may_use_rings,
            declined,
        )
        self.mod = mod
        self.written: list[tuple[Any, ir.GlobalVar]] = []
        self.made_by = {b.var: b.value for b in block.bindings if isinstance(b, relax.VarBinding)}
        self.users: dict[ir.Var, list[Any]] = defaultdict(list)
        for binding in nodes_in(func.body, relax.VarBinding, relax.MatchCast):
            for var in set(nodes_in(binding.value, ir.Var)):
                self.users[var].append(binding.var)

    def fused(self) -> Any:
        calls: dict[ir.Var, Any] = {}
        for var, call in self.made_by.items():
            try:
                if _settings_of(call, self.mod):
                    calls |= self._marked(var, call)
                elif found := self._whole(var, call) if name_of(call) in _WHOLE else self._spelled(var, call):
                    result = self._absorbing(found, var)
                    calls[result] = [relax.VarBinding(result, self._call(found, result))]
            except Refusal as why:
                self.declined.append(
                    f"unfused-attention {var.name} keeps its scores in memory: {why.message}"
                )
        bindings = [new for old in self.block.bindings for new in calls.get(old.var, [old])]
        return type(self.block)(bindings) if calls else self.block

    def _elements(self, sizes: list[ir.Expr]) -> tuple[Axes, Elements]:
        axes = new_axes("int64")
        return axes, Elements(self.mod, self.made_by, dict(zip(axes, sizes, strict=False)))

    def _marked(self, var: ir.Var, call: ir.Call) -> dict[ir.Var, list[relax.VarBinding]]:
        """For a call of a function with the attribute `ATTENTION`, what to put in place of which bindings."""
        settings = _settings_of(call, self.mod)
        tensors = [arg for arg in call.args[1].fields if not ir.is_prim_expr(arg)]
        shapes: Any = list(map(shape_of, tensors))
        (sequences, heads, queries, width), (_, shared, keys, value_width) = shapes[0], shapes[2]
        axes, elements = self._elements([sequences, heads, queries, keys])
        sequence_, head, query, key, column = axes
        of_keys = [sequence_, head // (heads // shared), key, column]
        places = [sequence_, head, query, column], of_keys, of_keys
        score = RAW * float(settings["scale"])
        for mask, shape in zip(tensors[3:], shapes[3:], strict=True):
            score += elements.traced(elements.load(mask, broadcast(shape, axes[:4]))).astype("float32")
        band = None, keys * 0 if settings["causal"] else None
        operands = list(map(elements.load, tensors, places))
        found = _Found(elements, axes, (width, value_width), operands, score, places[0], band, is_safe=True)
        if isinstance(var.ty, relax.TensorType):
            result = self._absorbing(found, var)
            return {result: [relax.VarBinding(result, self._call(found, result))]}
        output, found.log_sum = sorted(self.users[var], key=lambda item: self.made_by[item].index)
        result = self._absorbing(found, output)
        both = relax.DataflowVar("attention", relax.TupleType([result.ty, found.log_sum.ty]))
        items = {x: [relax.VarBinding(x, both[i])] for i, x in enumerate((result, found.log_sum))}
        return items | {var: [relax.VarBinding(var, call), relax.VarBinding(both, self._call(found, result))]}

    def _whole(self, var: ir.Var, call: ir.Call) -> _Found:
        shapes: Any = list(map(shape_of, call.args))
        if None in shapes or not constant(shapes[0][2]) or not constant(shapes[1][2]):
            raise unsuited("its shapes or its number of heads are not known")
        (sequences, queries, heads, width), (_, keys, shared, value_width) = shapes[0], shapes[2]
        axes, elements = self._elements([sequences, heads, queries, keys])
        sequence_, head, query, key, column = axes
        places = [
            [sequence_, query, head, column],
            *[[sequence_, key, head // (heads // shared), column]] * 2,
        ]
        operands = list(map(elements.load, call.args, places))
        scale = call.attrs.scale
        score = RAW * (float(scale.value) if scale is not None else (constant(width) or 1) ** -0.5)
        if len(call.args) > 3:
            score += elements.traced(elements.load(call.args[3], broadcast(shapes[3], axes[:4]))).astype(
                "float32"
            )
        band = band_of(call, queries, keys)
        return _Found(elements, axes, (width, value_width), operands, score, places[0], band)

    def _spelled(self, var: ir.Var, call: Any) -> _Found | None:
        """`call` may be the second matmul. None if its left operand has nothing to do with a softmax."""
        if name_of(call) != _MATMUL or (culprit := self._way_to(call.args[0], _SOFTMAX)) is None:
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

        def made_by(expr: ir.Expr, name: str) -> list[ir.TensorLoad]:
            return [
                x
                for x in loads_in(expr)
                if name_of(elements.producer(x)) == name and all(map(equal, x.indices[-2:], axes[2:4]))
            ]

        weight, is_safe = elements.traced(factor(call, 0, batch, axes.query, axes.key)), False
        weight, extra = without_factor(weight)
        if (
            isinstance(weight, tirx.Select)
            and number_in(weight.true_value) == 0
            and made_by(weight.false_value, _SOFTMAX)
        ):
            weight, test, is_safe = without_factor(weight.false_value)[0], weight.condition, True
        if extra != 1 or not isinstance(weight, ir.TensorLoad) or not made_by(weight, _SOFTMAX):
            raise unsuited(
                f"{self._named(culprit, 'its layout')} stands between its softmax and its second matmul"
            )
        softmax = elements.producer(weight)
        if int(softmax.attrs.axis) % len(weight.indices) != len(weight.indices) - 1:
            raise unsuited("its softmax is not over the keys")
        entry = elements.load(softmax.args[0], list(weight.indices))
        if is_safe and not _tests_for_no_key(elements, test, entry):
            raise unsuited("relax.where stands between its softmax and its second matmul")
        score = elements.traced(entry)
        products = made_by(score, _MATMUL)
        if (
            not products
            or not all(tvm_ffi.structural_equal(x, products[0]) for x in products)
            or set(axes[2:4]) & set(nodes_in(products[0].indices[:-2], ir.Var))
        ):
            others = [
                elements.producer(x)
                for x in loads_in(score)
                if self._way_to(elements.tensors[x.source], _MATMUL) is not None
            ]
            if not others:
                return None
            raise unsuited(f"{name_of(others[0])} stands between its first matmul and its softmax")
        first, own = elements.producer(products[0]), list(products[0].indices[:-2])
        score = mapped(
            score,
            (
                ir.TensorLoad,
                lambda x: RAW.astype(x.ty.dtype) if tvm_ffi.structural_equal(x, products[0]) else x,
            ),
        )
        operands = [
            factor(first, 0, own, axes.query, axes.column),
            factor(first, 1, own, axes.column, axes.key),
        ]
        operands.append(factor(call, 1, batch, axes.key, axes.column))
        widths = first.args[0].ty.shape.values[-1], value_width
        return _Found(
            elements, axes, widths, operands, score, [*batch, axes.query, axes.column], is_safe=is_safe
        )

    def _way_to(self, tensor: Any, wanted: str, depth: int = 12) -> list[str] | None:
        """The operators on the way back from a tensor to the one wanted, if no matmul comes first."""
        call = self.made_by.get(tensor) if isinstance(tensor, ir.Var) else None
        if call is None or not depth or name_of(call) in (wanted, _MATMUL):
            return [] if name_of(call) == wanted else None
        ways = (self._way_to(var, wanted, depth - 1) for var in nodes_in(call, ir.Var))
        return next(([name_of(call) or "", *way] for way in ways if way is not None), None)

    @staticmethod
    def _named(way: list[str], otherwise: str) -> str:
        harmless = "", "relax.astype", "relax.broadcast_to", *RESHAPES
        return next((name for name in way if name not in harmless), otherwise)

    def _absorbing(self, found: _Found, var: ir.Var) -> ir.Var:
        """The last tensor that only moves or rounds the result, and still has its columns adjacent."""
        while (
            isinstance(var, relax.DataflowVar)
            and len(self.users[var]) == 1
            and (user := self.users[var][0]) in self.made_by
        ):
            call, index, shapes = self.made_by[user], found.index, (shape_of(var), shape_of(user))
            if None in shapes:
                break
            if name_of(call) in RESHAPES:
                index = reshaped(index, *shapes)  # type: ignore[arg-type]
            elif name_of(call) == "relax.permute_dims":
                index = [index[axis] for axis in permutation(call, len(index))]
            elif not isinstance(call, ir.Var) and (
                name_of(call) != "relax.astype" or user.ty.dtype.dtype not in (*HALVES, "float32")
            ):
                break
            known = found.elements.axes | {found.axes.column: found.widths[1]}
            index = [simplified(i, known) for i in index]
            if stride_of(simplified(flat_index(index, shapes[1]), known), found.axes.column) != 1:  # type: ignore[arg-type]
                break
            var, found.index = user, index
        return var

    def _call(self, found: _Found, result: ir.Var) -> ir.Expr:
        if not all(map(constant, found.widths)):
            raise unsuited("the width of its heads is symbolic")
        elements, axes = found.elements, found.axes
        sequences, heads, queries, keys = elements.axes.values()
        ways = [
            _sources(elements, x, axes.column, width, scales)
            for x, width, scales in zip(
                found.operands, (found.widths[0], *found.widths), (True, True, False), strict=True
            )
        ]
        kinds = [
            dtype
            for dtype in (*HALVES, "float32", found.operands[0].ty.dtype)
            if all(any(x.ty.dtype == dtype for x, _ in way) for way in ways)
        ]
        if not kinds:
            raise unsuited("its queries, keys and values differ in type")
        (q, a), (k, b), (v, _) = ([pair for pair in way if pair[0].ty.dtype == kinds[0]][-1] for way in ways)
        score = in_float32(substitute(found.score, {RAW: RAW * (a * b)}))
        score, band = with_band(score, axes, equal(queries, keys))
        low, high = (
            x if y is None else y if x is None else join(x, y)
            for x, y, join in zip(band, found.band, (tirx.max, tirx.min), strict=True)
        )
        band = low, high
        score = mapped(
            score, (tirx.Mul, lambda x: RAW * bare[1] if (bare := without_factor(x))[0].same_as(RAW) else x)
        )
        score = rounded_if_masked(score, found.score)
        bare, scale = without_factor(score)
        score, unit = (RAW, scale * LOG2_E) if bare.same_as(RAW) and scale > 0 else (score, LOG2_E)
        output = tirx.decl_buffer(shape_of(result), result.ty.dtype.dtype, "output", layout=None)
        inputs = list(dict.fromkeys(load.source for load in loads_in([q, k, v, score])))
        outputs = [output]
        if found.log_sum is not None:
            outputs.append(tirx.decl_buffer(shape_of(found.log_sum), "float32", "log_sum", layout=None))
        shapes = [n for buffer in (*inputs, *outputs) for n in buffer.shape]
        used = nodes_in(
            [*shapes, *elements.axes.values(), *(n for n in band if n is not None), score, q, k, v], ir.Var
        )
        scalars = [n for n in dict.fromkeys(used) if ir.is_prim_expr(n) and n not in {*shapes, *axes, RAW}]
        domain = elements.axes | {axes.column: tirx.max(*found.widths)}
        formulas = [
            Formula(output[tuple(found.index)], value, domain, {}, True) for value in (q, k, v, score)
        ]
        formulas += [Formula(x[axes[:3]], RAW, domain, {}, True) for x in outputs[1:]]
        index = index_type([*inputs, output], [replace(formulas[0], reduced=dict(list(domain.items())[:3]))])
        formulas, views = flattened(formulas, [*inputs, *outputs], index)
        new = Axes(*formulas[0].axes)
        q, k, v, score = (substitute(f.value, dict(zip(f.axes, new, strict=True))) for f in formulas[:4])
        log_sums = (substitute(f.target, dict(zip(f.axes, new, strict=True))) for f in formulas[4:])
        sequences, queries, keys = (n.astype(index) for n in (sequences, queries, keys))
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
            band=tuple(
                None if n is None else tirx.max(tirx.min(n, keys), -queries).astype(index) for n in band
            ),  # type: ignore[arg-type]
        )
        params = [*inputs, *scalars, *outputs]
        stmts = [tirx.DeclBuffer(view, data=buffer.data) for buffer, view in views.items()]
        fields = (getattr(problem, each.name) for each in dataclasses.fields(problem))
        key = [params, stmts, *(x for x in fields if x is not problem.known)]
        same = (
            callee
            for known, callee in self.written
            if tvm_ffi.structural_equal(known, key, map_free_vars=True)
        )
        if (callee := next(same, None)) is None:  # Models repeat their layers.
            func = as_function(params, [*stmts, attention(problem, self.arch, self.may_use_rings)])
            self.written.append((key, callee := self.builder.add_func(func, "attention")))
        kinds = result.ty if found.log_sum is None else [result.ty, found.log_sum.ty]
        return relax.call_tir(callee, [*(elements.tensors[buffer] for buffer in inputs), *scalars], kinds)


def _sources(
    elements: Elements, load: ir.TensorLoad, column: ir.Var, width: ir.Expr, may_scale: bool
) -> list[tuple[ir.TensorLoad, float]]:
    """The ever earlier tensors that an operand could be read from, each with the factor it then lacks."""
    found, scale, known = [(load, 1.0)], 1.0, elements.axes | {column: width}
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


def _group(operands: list[ir.Expr], axes: Axes, heads: int) -> int:
    """How many adjacent heads read the same keys and values."""
    outer, inner = (ir.Var(name, axes.head.ty) for name in ("outer", "inner"))
    for group in (n for n in range(heads, 1, -1) if heads % n == 0):
        known = {outer: outer * 0 + heads // group, inner: inner * 0 + group}
        indices = (
            simplified(substitute(x.indices[0], {axes.head: outer * group + inner}), known) for x in operands
        )
        if inner not in set(nodes_in(list(indices), ir.Var)):
            return group
    return 1


def _tests_for_no_key(elements: Elements, test: ir.Expr, entry: ir.TensorLoad) -> bool:
    """Whether the test holds exactly if the softmax's whole row is minus infinity, as PyTorch spells that."""
    loads = loads_in(test)
    call = elements.producer(loads[0]) if len(loads) == 1 else None
    if (
        call is None
        or name_of(call) != "relax.max"
        or not call.attrs.keepdims
        or [int(a) % len(entry.indices) for a in call.attrs.axis or ()] != [len(entry.indices) - 1]
    ):
        return False
    if not all(map(equal, loads[0].indices[:-1], entry.indices[:-1])):
        return False
    each = elements.traced(
        elements.load(call.args[0], list(entry.indices)), lambda x: x.source.same_as(entry.source)
    )

    def outcome(is_masked: bool) -> list[Any]:
        def decided(node: Any) -> ir.Expr:
            is_test = tvm_ffi.structural_equal(node.a, entry) and number_in(node.b) == -math.inf
            return tirx.const(is_masked == isinstance(node, tirx.EQ)) if is_test else node

        value = tvm.sym.Analyzer().simplify(mapped(each, ((tirx.EQ, tirx.NE), decided)))
        return [
            constant(x)
            for x in (value, tvm.sym.Analyzer().simplify(mapped(test, (ir.TensorLoad, lambda _: value))))
        ]

    return outcome(True) == [0, 1] and outcome(False) == [1, 0]
