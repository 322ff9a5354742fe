"""Evaluates a row of loop nests with NumPy, in float64. It shares nothing with TVM's lowering or with ours.

A value is rounded to its type only where it is cast or stored.
"""

import math

import numpy as np
import tvm_ffi
from tvm import ir, tirx

MOST_TERMS = 5_000_000  # in one nest

_BINARY = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Mod: np.fmod,
    tirx.Min: np.fmin,
    tirx.Max: np.fmax,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
    tirx.BitwiseAnd: np.bitwise_and,
    tirx.BitwiseXor: np.bitwise_xor,
    tirx.RShift: np.right_shift,
}
_FUNCTIONS = {
    **{
        name: getattr(np, name)
        for name in ["exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "fabs", "isnan"]
    },
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=["float64"]),
    "pow": np.power,
    "if_then_else": np.where,
}


class TooManyTerms(Exception):
    pass


def evaluate(func, arrays):
    """Runs the function in place on the arrays."""
    known = dict(zip(func.params, arrays, strict=True))
    for buffer, array in list(known.items()):
        known |= {
            n: np.array(size, str(n.ty.dtype))
            for n, size in zip(buffer.shape, array.shape, strict=True)
            if isinstance(n, ir.Var)
        }
    root = func.body.block
    with np.errstate(all="ignore"):
        for buffer in root.alloc_buffers:
            known[buffer] = np.zeros([max(int(_value(n, known)), 0) for n in buffer.shape], str(buffer.dtype))
        for nest in tirx.stmt_list(root.body) if root.name_hint == "root" else [func.body]:
            _run(nest, dict(known))
    return arrays


def _run(nest, known):
    while isinstance(nest, tirx.For):
        nest = nest.body
    block = nest.block
    extents = {axis.var: max(int(_value(axis.dom.extent, known)), 0) for axis in block.iter_vars}
    if math.prod(extents.values()) > MOST_TERMS:
        raise TooManyTerms
    reduced = [axis.var for axis in block.iter_vars if int(axis.iter_type) == 2]
    kept = [var for var in extents if var not in set(reduced)]
    shape = [extents[var] for var in (*reduced, *kept)]
    grids = np.indices(shape, sparse=True)
    known |= {var: grid.astype(str(var.ty.dtype)) for var, grid in zip((*reduced, *kept), grids, strict=True)}
    if 0 in shape[len(reduced) :]:
        return
    if block.init is not None:
        _execute(block.init, known)
    if 0 in shape:
        return
    update = block.body
    if reduced and isinstance(update, tirx.BufferStore) and type(update.value) in _BINARY:
        total, term = update.value.a, update.value.b
        assert tvm_ffi.structural_equal(total, update.buffer[tuple(update.indices)])
        combine, terms = _BINARY[type(update.value)], np.broadcast_to(_value(term, known), shape)
        result = combine.reduce(terms, tuple(range(len(reduced))), terms.dtype, keepdims=True)
        _store(update, combine(_value(total, known), result), known)
        return
    for point in np.ndindex(*shape[: len(reduced)]):
        _execute(
            update, known | {k: np.array(i, str(k.ty.dtype)) for k, i in zip(reduced, point, strict=True)}
        )


def _execute(body, known):
    for stmt in tirx.stmt_list(body):
        if isinstance(stmt, tirx.Bind):
            known[stmt.var] = _value(stmt.value, known)
        else:
            _store(stmt, _value(stmt.value, known), known)


def _store(store, value, known):
    array = known[store.buffer]
    *at, value = np.broadcast_arrays(*(_value(i, known) for i in store.indices), value)
    array[tuple(at)] = value.astype(array.dtype) if at else value.astype(array.dtype).reshape(())


def _wide(array):
    return array.astype("float64") if "float" in array.dtype.name else array


def _value(expr, known):
    dtype = str(expr.ty.dtype)
    match expr:
        case ir.Var():
            return known[expr]
        case tirx.IntImm() | tirx.FloatImm():
            return _wide(np.array(expr.value).astype(dtype))
        case ir.TensorLoad():  # An index may be out of range in an arm that is not chosen.
            array = known[expr.source]
            pairs = zip(expr.indices, array.shape, strict=True)
            at = tuple(np.clip(_value(i, known).astype("int64"), 0, n - 1) for i, n in pairs)
            return _wide(np.asarray(array[at]) if array.size else np.zeros((), dtype))
        case tirx.Cast():
            return _wide(np.asarray(_value(expr.value, known)).astype(dtype))
        case tirx.Select():
            return np.where(*(_value(x, known) for x in (expr.condition, expr.true_value, expr.false_value)))
        case tirx.Not():
            return np.logical_not(_value(expr.a, known))
        case tirx.Div():
            quotient = np.true_divide(_value(expr.a, known), _value(expr.b, known))
            return quotient if "float" in dtype else quotient.astype(dtype)
        case ir.Call():
            return _FUNCTIONS[expr.op.name.partition(".")[2]](*(_value(x, known) for x in expr.args))
    return _BINARY[type(expr)](_value(expr.a, known), _value(expr.b, known))
