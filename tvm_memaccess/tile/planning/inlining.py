"""Decides which tiles get registers of their own. The others are computed where they are read."""

from collections import Counter
from collections.abc import Sequence

from tvm import ir, tirx

from ...ir.build import substitute
from ...ir.nodes import global_loads_in, nodes_in, unnarrowed
from ..program import (
    Assign,
    Dot,
    Load,
    Loop,
    Map,
    Op,
    Scalars,
    Store,
    Walk,
    axes_of,
    every,
    is_read,
    mistake,
    new_tile,
    of_kind,
    read,
    reads_in,
    shape_of,
    turned,
    with_values,
)
from .conditions import edge_margins

_SMALL = 64  # nodes of an expression that may be repeated


def is_small(expr: ir.Expr) -> bool:
    return len(nodes_in(expr, ir.Expr)) <= _SMALL


def guarded(load: Load) -> ir.Expr:
    """The value of a load that has no place yet."""
    tests = [test for index, low, high in load.ranges for test in (index >= low, index < high)]
    return tirx.if_then_else(tirx.all(load.args[2], *tests), *load.args[:2])


def written_by(walk: Walk) -> set[ir.Var]:
    return {
        target.source for store in of_kind(walk.body, Store) for target in global_loads_in(store.args[0])[-1:]
    }


def carried_in(ops: Sequence[Op]) -> set[ir.Var]:
    return {op.result for op in of_kind(ops, Assign)}


def _handed_on(ops: Sequence[Op]) -> set[ir.Var]:
    """The carried tiles, and those that they are set to at the end of a trip."""
    return carried_in(ops) | {op.sources[0] for op in of_kind(ops, Assign)}


def with_scalars_inlined(ops: list[Op]) -> list[Walk]:
    """The walks, without views, constants, small functions of indices, and scalars from memory."""
    values: dict[ir.Var, ir.Expr] = {}
    kept = _handed_on(ops)

    def inlined(body: list[Op], written: set[ir.Var], in_loop: bool) -> list[Op]:
        rest: list[Op] = []
        for op in body:
            op.args = list(with_values(op.args, values))
            if isinstance(op, Loop):
                if op.sources:
                    cause = "this loop's end is computed from tiles, or from an array that the walk writes"
                    raise mistake(op.line, f"{cause}. Use sizes, corners and scalars from tile.load")
                op.body = inlined(op.body, written, True)
            is_scalar = op.shape == (1, 1) and not op.sources
            is_loaded = is_scalar and isinstance(op, Load) and not op.place and op.array not in written
            if op.result in kept or not (is_loaded or isinstance(op, Map)):
                rest.append(op)
                continue
            value = guarded(op) if isinstance(op, Load) else op.args[0]
            if is_scalar and not in_loop and (is_loaded or not is_small(value)):
                values[op.result] = ir.Var(op.result.name, value.ty)
                rest.append(Scalars(args=[], stmts=[tirx.Bind(values[op.result], value)]))
            elif is_read(value) or is_scalar or (not op.sources and is_small(value)):
                values[op.result] = value
            else:
                rest.append(op)
        return rest

    walks = []
    for op in ops:
        op.args = list(with_values(op.args, values))
        if isinstance(op, Walk):
            op.body = inlined(op.body, written_by(op), False)
            walks += [op] if of_kind(op.body, Store) else []
        elif isinstance(op, Map):
            values[op.result] = op.args[0]
        else:
            raise mistake(op.line, "this stands outside a walk. Move it into `for task in tile.walk(...)`")
    return walks


def inline_single_uses(walk: Walk) -> None:
    """Also drops what nothing uses, makes each factor a tile, and has a loop's products add in place."""
    while _drop_unused(walk):
        pass
    uses = Counter(tile for op in every(walk.body) for tile in op.sources)
    kept = _handed_on(walk.body)
    for scope in (walk, *of_kind(walk.body, Loop)):
        maps: dict[ir.Var, Op] = {}
        for op in list(scope.body):
            for tile in [tile for tile in op.sources if tile in maps and _may_inline(maps[tile], op)]:
                op.args = list(with_values(op.args, {tile: maps[tile].args[0]}))
                scope.body.remove(maps.pop(tile))
            is_edge = isinstance(scope, Loop) and edge_margins(op)
            if isinstance(op, Map) and uses[op.result] == 1 and op.result not in kept and not is_edge:
                maps[op.result] = op
        scope.body = [
            new for op in scope.body for new in (_with_factors(op) if isinstance(op, Dot) else [op])
        ]
    for loop in of_kind(walk.body, Loop):
        _add_in_place(loop)


def _drop_unused(walk: Walk) -> bool:
    used = {tile for op in every(walk.body) for tile in op.sources}
    before = len(list(every(walk.body)))
    for scope in (walk, *of_kind(walk.body, Loop)):
        scope.body = [
            op
            for op in scope.body
            if op.result in used or (op.result is None and (op.body or not isinstance(op, Loop)))
        ]
    return len(list(every(walk.body))) < before


def _may_inline(op: Op, reader: Op) -> bool:
    """A value that is broadcast is repeated, so it must be cheap."""
    if isinstance(reader, Load) or (
        isinstance(reader, Store)
        and op.result in {x.source for x in reads_in([reader.args[0], reader.args[2]])}
    ):
        return False
    size = op.shape[0] * op.shape[1]
    is_repeated = size < reader.shape[0] * reader.shape[1] and not isinstance(reader, Dot)
    if isinstance(reader, Dot):
        is_repeated = 1 in op.shape
    return not is_repeated or not nodes_in(op.args, ir.Call, tirx.Div)


def _with_factors(dot: Dot) -> list[Op]:
    """The product, after a map for each factor that is more than a tile or its narrowing from float32."""
    ops: list[Op] = []
    for side in (0, 1):
        value = dot.args[side]
        core = unnarrowed(value)
        if is_read(core) and None not in axes_of(core):
            continue
        shape = dot.shape[side], dot.depth
        reads = [axes_of(load) for load in reads_in(core)]
        if [1, 0] in reads and [0, 1] not in reads:  # It keeps the order of the tiles that it reads.
            tile = new_tile("factor", shape[::-1], core.ty.dtype)
            core, element = turned(core), turned(read(tile))
        else:
            element = read(tile := new_tile("factor", shape, core.ty.dtype))
        ops.append(Map(args=[core], shape=shape_of(tile), result=tile, line=dot.line))
        dot.args[side] = element.astype(value.ty.dtype)
    return [*ops, dot]


def _add_in_place(loop: Loop) -> None:
    for assign in [op for op in loop.body if isinstance(op, Assign)]:
        carried, last = assign.result, assign.sources[0]
        dot = next((op for op in loop.body if isinstance(op, Dot) and last.same_as(op.result)), None)
        if dot is None:
            continue
        later = list(every(loop.body[loop.body.index(dot) + 1 :]))
        others = [*reads_in(dot.args[:2]), *(x for x in reads_in(dot.args[2]) if axes_of(x) != [0, 1])]
        if carried in {*(x.source for x in others), *(tile for op in later for tile in op.sources)}:
            continue
        dot.result = carried
        loop.body.remove(assign)
        for op in later:
            op.args = list(substitute(op.args, {last: carried}))
