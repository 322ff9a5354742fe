"""Falls back to unfused kernels when a call passes one array as both an input and an output.

Without `tirx.noalias`, one array may be both an input and an output. The source may have finished reading
it, into an intermediate buffer, before it writes. A fused kernel does both at once.
"""

import contextlib

from tvm import ir, s_tir, tirx

from ..compute.computation import Formula, equal, may_be_one_array
from ..core.decisions import Refusal
from ..ir import ops
from ..ir.build import substitute, with_statements
from ..ir.nodes import IN_PLACE, NOALIAS, has_kernels, loads_in, nodes_in
from ..kernels.elementwise import aligned_outputs
from ..kernels.reading import read_nest
from ..kernels.reduction.match import aligned_rows
from .dlight_checks import flat_formulas
from .elements import flat_index

BufferPair = tuple[ir.Var, ir.Var]


def may_run_in_place(func: tirx.PrimFunc, source: ir.Var, output: ir.Var) -> bool:
    """Whether the function is element-wise, and reads `source` only where it writes `output`."""
    return _is_read_where_written(_elementwise_formulas(func), source, output)


def same_array(a: ir.Var, b: ir.Var) -> ir.Expr:
    """Tests on the host whether two buffers start at the same address."""
    return tirx.EQ(ops.address(a), ops.address(b))


def safe_pairs(func: tirx.PrimFunc) -> list[tuple[int, int]]:
    """The positions of each input and output that a call may pass one array for, once it is scheduled."""
    params = {param: i for i, param in enumerate(func.params) if tirx.is_buffer_var(param)}
    written = {store.buffer for store in nodes_in(func.body, tirx.BufferStore)}
    pairs = [(a, b) for b in params if b in written for a in params if not a.same_as(b)]
    if not isinstance(func.body, s_tir.SBlockRealize) or has_kernels(func.body):
        pairs = [] if func.attrs.get(NOALIAS) else pairs
    elif func.attrs.get(NOALIAS):
        formulas = _elementwise_formulas(func)
        pairs = [(a, b) for a, b in pairs if a not in written and _is_read_where_written(formulas, a, b)]
    else:
        racing = {pair for nest in tirx.stmt_list(func.body.block.body) for pair in _racing(nest)}
        pairs = [(a, b) for a, b in pairs if may_be_one_array(a, b) and racing.isdisjoint({(a, b), (b, a)})]
    return [(params[a], params[b]) for a, b in pairs]


def _racing(nest: tirx.Stmt) -> list[BufferPair]:
    """Each (read, written) pair of buffers that the nest accesses at different positions."""
    try:
        formulas = read_nest(nest, set())
    except Refusal:
        return []

    def position(access: ir.TensorLoad) -> ir.Expr:
        return flat_index([i.astype("int64") for i in access.indices], access.source.shape)

    return [
        (load.source, formula.target.source)
        for formula in formulas
        for load in loads_in(formula.value)
        if not equal(position(load), position(formula.target), formula.axes | formula.reduced)
    ]


def pairs_at_risk(func: tirx.PrimFunc) -> list[BufferPair]:
    """Each (input, output) that fusing may get wrong if they are one array."""
    nests = tirx.stmt_list(func.body.block.body)
    if func.attrs.get(NOALIAS) or IN_PLACE in func.attrs or len(nests) < 2:
        return []
    reads = [{load.source for load in loads_in(nest)} for nest in nests]
    writes = [{store.buffer for store in nodes_in(nest, tirx.BufferStore)} for nest in nests]
    formulas = _over_the_same_axes(func)
    pairs = []
    for output in (param for param in func.params if any(param in each for each in writes)):
        first = next(i for i, each in enumerate(writes) if output in each)
        for source in (param for param in func.params if any(param in each for each in reads)):
            if source.same_as(output) or not may_be_one_array(source, output):
                continue
            is_read_later = any(source in each for each in reads[first + 1 :])
            if is_read_later or not _is_read_where_written(formulas, source, output):
                pairs.append((source, output))
    return pairs


def _over_the_same_axes(func: tirx.PrimFunc) -> list[Formula]:
    with contextlib.suppress(Refusal):
        formulas = flat_formulas(func)
        return (aligned_rows if any(formula.reduced for formula in formulas) else aligned_outputs)(formulas)
    return []


def _elementwise_formulas(func: tirx.PrimFunc) -> list[Formula]:
    formulas = _over_the_same_axes(func)
    return [] if any(formula.reduced for formula in formulas) else formulas


def _is_read_where_written(formulas: list[Formula], source: ir.Var, output: ir.Var) -> bool:
    """Whether each element of `source` is read only by the thread that writes it in `output`."""
    writers = [formula for formula in formulas if formula.target.source.name == output.name]
    loads = [(f, x.indices[0]) for f in formulas for x in loads_in(f.value) if x.source.name == source.name]
    return len(writers) == 1 and all(
        equal(index, writers[0].target.indices[0], writers[0].axes | writers[0].reduced)
        and set(nodes_in(index, ir.Var)).issuperset(reader.reduced)  # Else all of a row's threads read it.
        for reader, index in loads
    )


def unless_in_place(fused: tirx.PrimFunc, unfused: tirx.PrimFunc, pairs: list[BufferPair]) -> tirx.PrimFunc:
    """One function that runs `unfused` if the two arguments of any pair start at the same address."""
    copy = s_tir.renew_defs(unfused)
    same = dict(zip(_defined_by(copy), _defined_by(unfused), strict=True))
    one, other = substitute(copy.body.block, same), fused.body.block
    tests = (same_array(*pair) for pair in pairs)
    # TVM lowers a cross-thread reduction only if no other block in its scope writes the same buffer.
    arms = (s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "arm", x.body)) for x in (one, other))
    branch = tirx.IfThenElse(tirx.any(*tests), *arms)
    return with_statements(fused, [branch], [*one.alloc_buffers, *other.alloc_buffers])


def _defined_by(func: tirx.PrimFunc) -> list[ir.Var]:
    shapes = [[p.shape, p.strides, p.elem_offset] for p in func.params if tirx.is_buffer_var(p)]
    return [*func.params, *nodes_in(shapes, ir.Var)]
