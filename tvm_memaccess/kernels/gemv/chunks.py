"""Loads 16 bytes of a matrix's row, a *chunk*, and gives its weights in pairs, as mma takes them.

A sum may take K in any order, if both factors agree. So weights are paired as they unpack most cheaply, and
the vector follows. No copy of the matrix is needed.
"""

from collections.abc import Sequence

from tvm import ir, tirx

from ...compute.computation import advances, has_vectors, unsuited, widest
from ...compute.packed import WORD_BITS, WORD_BYTES, Packing
from ...compute.pairs import number_at, pair_of
from ...compute.vector_code import Point, VectorCode
from ...core.arch import MAX_ACCESS_BYTES
from ...ir import ops
from ...ir.build import new_buffer, ramp, substitute
from .match import Product

WORDS = MAX_ACCESS_BYTES // WORD_BYTES  # in a chunk

Order = list[tuple[int, int]]  # the two steps along K of each pair


def length_of(product: Product) -> int:
    """The weights in a chunk."""
    packing = product.packing
    return _runs(packing) * packing.period if packing else 2 * WORDS


def _runs(packing: Packing) -> int:
    """In a chunk."""
    return WORDS // packing.words


def has_chunks(product: Product) -> bool:
    """Whether its rows are whole chunks, which are contiguous and aligned."""
    (length,) = product.formula.reduced.values()
    packing = product.packing
    if int(length) % length_of(product):
        return False
    if packing is None:
        return widest(product.matrix.source) == length_of(product)
    first, count = packing.first, MAX_ACCESS_BYTES // packing.first.ty.dtype.itemsize
    element, run = ir.Var("element", packing.run.ty), packing.run
    if not advances(first, run, count // _runs(packing)):
        return False
    start = substitute(first.indices[0], {run: run * 0})
    return widest(first.source) == count and has_vectors(first.source[start + element], element, count)


def sharing_a_row(chunks: int, spans: Sequence[int], most_turns: int) -> tuple[int, int]:
    """The first of those numbers of threads that leaves the fewest idle, and the chunks that each takes."""
    fitting = [n for n in spans if chunks <= n * most_turns]
    if not fitting:
        raise unsuited("a block cannot hold a row")
    span = min(fitting, key=lambda n: -chunks % n)
    return span, -(-chunks // span)


def order_of(product: Product) -> Order:
    within = _order_in_a_run(product.packing) if product.packing else [(0, 1)]
    starts = range(0, length_of(product), 2 * len(within))
    return [(start + a, start + b) for start in starts for a, b in within]


def _order_in_a_run(packing: Packing) -> Order:
    """Numbers that lie alike in a word's two halves are unpacked together."""
    places = [(offset // WORD_BITS, offset % 16, offset) for offset in packing.offsets]
    steps = sorted(range(packing.period), key=places.__getitem__)
    return list(zip(steps[::2], steps[1::2], strict=True))


def in_pairs(values: Sequence[ir.Expr], order: Order) -> list[ir.Expr]:
    return [ops.call(ops.PAIR, values[a], values[b], str(values[a].ty.dtype)) for a, b in order]


def weights_of(
    product: Product, rows: Sequence[Point], chunk: ir.Expr, code: VectorCode
) -> list[list[ir.Expr]]:
    """For each row, the pairs of its chunk of that number. `code` gets their loads."""
    packing, length = product.packing, length_of(product)
    if packing is None:
        (k,) = product.formula.reduced
        lines = ([{**row, k: chunk * length + i} for i in range(length)] for row in rows)
        return [in_pairs(code.values(product.matrix, line), order_of(product)) for line in lines]
    runs, words = _runs(packing), packing.words
    points = [{**row, packing.run: chunk * runs + i} for row in rows for i in range(runs)]
    loaded = [word for point in points[::runs] for word in _words(packing.first, point, code)]
    pairs = []
    for i, value in enumerate(code.values(packing.value, points)):
        own = loaded[i * words : (i + 1) * words]
        for steps in _order_in_a_run(packing):
            pairs.append(pair_of(packing, value, [number_at(own, packing.offsets[step]) for step in steps]))
    return [pairs[i : i + length // 2] for i in range(0, len(pairs), length // 2)]


def _words(first: ir.TensorLoad, point: Point, code: VectorCode) -> list[ir.Expr]:
    """Those of the chunk that starts at this point."""
    array = first.source
    count = MAX_ACCESS_BYTES // array.dtype.itemsize
    held = new_buffer(f"{array.name}_in", count, array.dtype)
    chunk = array[ramp(substitute(first.indices[0], point), count)]
    code.stmts += [tirx.AllocBuffer(held), tirx.BufferStore(held, chunk, [ramp(0, count)])]
    return [
        tirx.reinterpret("uint32", held[ramp(i, count // WORDS)]) for i in range(0, count, count // WORDS)
    ]
