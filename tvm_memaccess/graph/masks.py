"""Packs an attention's mask into bits, and finds how far it lets each block of queries see.

Both are tensors of the graph, so all heads and all layers with that mask share them.
"""

import math
from collections.abc import Sequence

from tvm import ir, relax, tirx

from ..compute.computation import Axes, Formula
from ..core.arch import Device
from ..ir.build import substitute, twin
from ..ir.nodes import constant, loads_in, nodes_in
from ..kernels.attention.problem import HIDDEN, MASK_BLOCK, AttentionAxes, mask_key, mask_word
from ..kernels.writing import function_of
from .elements import Elements
from .scores import DataMask


def is_worth_packing(sizes: Axes, device: Device) -> bool:
    """Whether there are enough keys to skip some, or enough scores to make up for the launches that pack."""
    *rows, keys = (constant(n) or math.inf for n in sizes.values())
    return keys > 2 * MASK_BLOCK or math.prod(rows) * keys > device.sm_count * MASK_BLOCK**2


def scalars_in(exprs: Sequence[ir.Expr], buffers: Sequence[ir.Var], bound: Sequence[ir.Var]) -> list[ir.Var]:
    """The numbers that a function must be passed: all that it uses, but for its buffers' own sizes."""
    shapes = [n for buffer in buffers for n in buffer.shape]
    used = dict.fromkeys(nodes_in([*shapes, *exprs], ir.Var))
    return [n for n in used if ir.is_prim_expr(n) and n not in {*shapes, *bound}]


class PackedMasks:
    """Makes those tensors for one block of a Relax function. `bindings` collects the new ones."""

    def __init__(self, builder: relax.BlockBuilder, is_dataflow: bool) -> None:
        self.builder = builder
        self.kind = relax.DataflowVar if is_dataflow else relax.Var
        self.bindings: list[relax.VarBinding] = []
        self._made: dict[tuple[ir.Expr, ...], ir.Var] = {}

    def loads(self, mask: DataMask, elements: Elements, axes: AttentionAxes) -> list[ir.TensorLoad]:
        """An `Attention`'s `kept`, and then its `reach`."""
        used = set(nodes_in(mask.kept, ir.Var))
        one = tirx.const(1, "int64")
        rows = {var: elements.axes[var] if var in used else one for var in axes[:3]}
        sequence_, head, query = (var if var in used else one * 0 for var in rows)
        words = self._words(mask.kept, elements, rows, axes.key)
        reach = self._reach(words, not mask.hidden.same_as(HIDDEN), elements)
        ends = (elements.load(reach, [sequence_, query // MASK_BLOCK, one * side]) for side in (0, 1))
        return [elements.load(words, [sequence_, head, query, mask_word(axes.key)]), *ends]

    def _words(self, kept: ir.Expr, elements: Elements, rows: Axes, key: ir.Var) -> ir.Var:
        keys = elements.axes[key]
        word, bit = ir.Var("word", "int64"), ir.Var("bit", "int64")
        own = {var: twin(var) for var in rows}
        place = mask_key(word, bit)
        zero, one = (tirx.const(n, "uint32") for n in (0, 1))
        is_kept = tirx.if_then_else(place < keys, substitute(kept, own | {key: place}), tirx.const(False))
        shape = [*rows.values(), tirx.ceildiv(keys, MASK_BLOCK) * 4]
        target = tirx.decl_buffer(shape, "uint32", "words", layout=None)[(*own.values(), word)]
        value = tirx.Select(is_kept, one << bit.astype("uint32"), zero)
        return self._computed("mask_words", target, value, {bit: tirx.const(32, "int64")}, tirx.Add, elements)

    def _reach(self, words: ir.Var, is_finite: bool, elements: Elements) -> ir.Var:
        """Each row's reach, and then each block's. Under a finite fill, a row that keeps no key sees all."""
        sequences, heads, queries, count = words.ty.shape.values
        names = "sequence", "block", "side", "head", "row", "word"
        sequence_, block, side, head, row, word = (ir.Var(name, "int64") for name in names)
        two, plain = tirx.const(2, "int64"), elements.over({})
        blocks = tirx.Select(side.equal(0), count // 4 - word // 4, word // 4 + 1).astype("int32")
        value = tirx.Select(plain.load(words, [sequence_, head, row, word]).equal(0), tirx.const(0), blocks)
        rows = tirx.decl_buffer([sequences, heads, queries, two], "int32", "rows", layout=None)
        target = rows[sequence_, head, row, side]
        of_rows = self._computed("mask_rows", target, value, {word: count}, tirx.Max, elements)

        value = plain.load(of_rows, [sequence_, head, tirx.min(block * MASK_BLOCK + row, queries - 1), side])
        if is_finite:
            value = tirx.Select(value.equal(0), (count // 4).astype("int32"), value)
        shape = [sequences, tirx.ceildiv(queries, MASK_BLOCK), two]
        target = tirx.decl_buffer(shape, "int32", "reach", layout=None)[sequence_, block, side]
        reduced = {head: heads, row: tirx.min(queries, MASK_BLOCK)}
        return self._computed("mask_reach", target, value, reduced, tirx.Max, elements)

    def _computed(
        self,
        name: str,
        target: ir.TensorLoad,
        value: ir.Expr,
        reduced: Axes,
        combine: type,
        elements: Elements,
    ) -> ir.Var:
        """The tensor of a reduction that starts from zero."""
        output = target.source
        inputs = list(dict.fromkeys(load.source for load in loads_in(value)))
        scalars = scalars_in([value, *reduced.values()], [*inputs, output], [*target.indices, *reduced])
        formula = Formula(target, value, {}, reduced, True, combine, tirx.const(0, output.dtype))
        callee = self.builder.add_func(function_of([*inputs, *scalars, output], [formula]), name)
        args = [*(elements.tensors[buffer] for buffer in inputs), *scalars]
        if (key := (callee, *args)) not in self._made:
            kind = relax.TensorType(list(output.shape), str(output.dtype))
            self._made[key] = var = self.kind(name, kind)
            self.bindings.append(relax.VarBinding(var, relax.call_tir(callee, args, kind)))
        return self._made[key]
