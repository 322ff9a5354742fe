"""Turns a Python function over arrays into a PrimFunc."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import ir, tirx

from ...ir.nodes import nodes_in
from ..planning.inlining import with_scalars_inlined
from ..planning.proof import prove
from ..program import Store, of_kind
from ..stored import as_function, walks_of
from .arrays import Array
from .recording import recording, refused
from .values import as_tuple, computed, dtype_of


class Described(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str


def array(shape: Any, dtype: Any) -> Described:
    """Describes an array for a kernel. A string is a symbolic size, the same wherever it recurs."""
    return Described(as_tuple(shape), dtype_of(dtype))


def kernel(function: Callable[..., Any]) -> Callable[..., tirx.PrimFunc]:
    """Decorates a function that is written in tiles. Calling the result gives its PrimFunc.

    An argument with a shape and a type, such as a NumPy array or a `tile.array`, becomes a buffer. A variable
    of TVM's becomes a scalar parameter. Any other is a constant of this PrimFunc.
    """

    @functools.wraps(function)
    def traced(*args: Any, **keywords: Any) -> tirx.PrimFunc:
        bound = inspect.signature(function).bind(*args, **keywords)
        bound.apply_defaults()
        params: list[ir.Var] = []
        sizes: dict[str, ir.Var] = {}

        def parameter(name: str, given: Any) -> Any:
            if isinstance(given, ir.Var) and not tirx.is_buffer_var(given):
                params.append(given)
                return computed((), given)
            if hasattr(given, "shape") and hasattr(given, "dtype") and not isinstance(given, numbers.Number):
                params.append(_buffer(name, given, sizes))
                return Array(params[-1])
            if type(given) in (tuple, list):
                return type(given)(parameter(f"{name}{i}", each) for i, each in enumerate(given))
            return given

        with recording() as ops:
            for name, given in bound.arguments.items():
                bound.arguments[name] = parameter(name, given)
            if function(*bound.args, **bound.kwargs) is not None or not of_kind(ops, Store):
                raise refused(
                    f"{function.__name__} must return nothing, and write its results with tile.store"
                )
        func = as_function(function.__name__, params, ops)
        for walk in with_scalars_inlined(walks_of(func)):
            prove(walk)
        return func

    return traced


def _buffer(name: str, given: Any, symbols: dict[str, ir.Var]) -> ir.Var:
    def size(n: Any) -> ir.Expr:
        if isinstance(n, str) and n.isidentifier():
            return symbols.setdefault(n, ir.Var(n, "int64"))
        if isinstance(n, ir.Expr) and nodes_in(n, ir.Var):
            return n
        if isinstance(n, numbers.Integral | tirx.IntImm) and int(n) >= 0:
            return tirx.const(int(n), "int32" if int(n) < 1 << 30 else "int64")
        raise refused(f"{name} has the size {n!r}. Give an integer of at least 0, or a name")

    return tirx.decl_buffer(list(map(size, given.shape)), dtype_of(given.dtype), name)
