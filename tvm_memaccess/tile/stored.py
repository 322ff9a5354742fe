"""A tile program as a PrimFunc that names no target. It can be printed, saved and read back.

Each operation is a call of `T.memaccess.tile` inside loops over its shape.
"""

import json
from collections.abc import Sequence
from typing import Any

from tvm import ir, s_tir, tirx

from ..core.stored import from_json, to_json
from ..ir import ops as calls
from ..ir.build import sequence, serial, substitute, twin
from ..ir.nodes import NOALIAS, calls_in, name_of
from .program import (
    AXES,
    Assign,
    Dot,
    Load,
    Loop,
    Map,
    Op,
    Reduce,
    Scan,
    Settings,
    Store,
    Walk,
    every,
    read,
)

_KINDS = {kind.__name__.lower(): kind for kind in (Map, Assign, Dot, Reduce, Scan, Load, Store, Loop, Walk)}
_FIELDS = "how", "axis", "is_exclusive", "depth", "steps"
_SETTINGS = "warps", "stages", "roles"


def is_tile_kernel(func: tirx.PrimFunc) -> bool:
    return bool(calls_in(func.body, calls.TILE))


def as_function(name: str, params: Sequence[ir.Var], ops: list[Op]) -> tirx.PrimFunc:
    tiles = list(dict.fromkeys(op.result for op in every(ops) if op.result is not None))
    root = s_tir.SBlock([], [], [], "root", sequence(map(_nest, ops)), alloc_buffers=tiles)
    func = tirx.PrimFunc(list(params), s_tir.SBlockRealize([], True, root))
    return func.with_attr({NOALIAS: True, "s_tir": True, "global_symbol": name})


def _nest(op: Op) -> tirx.Stmt:
    fields = {"kind": type(op).__name__.lower(), "line": op.line}
    fields |= {name: getattr(op, name) for name in _FIELDS if hasattr(op, name)}
    if isinstance(op, Walk):
        fields |= {name: getattr(op.settings, name) for name in _SETTINGS}
        loops = dict(zip(op.vars, op.args, strict=True))
        args = [] if op.cuts is None else [op.cuts[0]]
    elif isinstance(op, Loop):
        loops, args = {op.var: op.args[0]}, []
    else:
        loops = dict(zip(AXES, op.shape, strict=True))
        args = op.args if op.result is None else [read(op.result), *op.args]
    body = sequence([calls.statement(calls.TILE, to_json(fields), *args), *map(_nest, op.body)])
    own = {var: twin(var) for var in loops}
    body = substitute(body, own)
    for var, extent in reversed(loops.items()):
        body = serial(own[var], extent, body)
    return body


def walks_of(func: tirx.PrimFunc) -> list[Op]:
    """The operations that `as_function` stored: walks, and the scalars that they use."""
    return list(map(_op, tirx.stmt_list(func.body.block.body)))


def _op(nest: tirx.Stmt) -> Op:
    loops = {}
    while isinstance(nest, tirx.For):
        loops[nest.loop_var] = nest.extent
        nest = nest.body
    first, *inner = tirx.stmt_list(nest)
    is_ours = name_of(getattr(first, "value", None)) == calls.TILE
    text, *args = first.value.args if is_ours else [ir.StringImm(json.dumps(None))]
    with from_json(
        str(text.value), "a tile kernel's statement ", "Write the kernel again with ma.tile."
    ) as stored:
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        kind = _KINDS[fields.pop("kind")]
        if kind is Walk:
            stated = {name: fields.pop(name) for name in _SETTINGS}
            fields["settings"] = Settings(**stated, is_strict=stated["stages"] is not None)
            fields |= {"vars": list(loops), "cuts": args[0].source if args else None}
        elif kind is Loop:
            (fields["var"],) = loops
        else:
            args = list(substitute(args, dict(zip(loops, AXES, strict=True))))
            result = None if kind is Store else args.pop(0).source
            return kind(args=args, shape=tuple(map(int, loops.values())), result=result, **fields)
    return kind(args=list(loops.values()), body=list(map(_op, inner)), **fields)
