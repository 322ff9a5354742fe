"""A Relax function under construction, to which translations add their calls."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import tvm
from tvm import ir, relax, tirx

from ..ir.nodes import loads_in, nodes_in
from ..kernels.writing import function_of_nests
from .sizes import Size, Sizes


class Function:
    """One function of the module that `builder` holds.

    Attributes:
        has_fallback: PyTorch can run what a translation declines, so translations decline where it is faster.
        tensors: For each buffer that formulas may load, the Relax tensor that it stands for.
        inner: For each other buffer, the loop nest that computes it, inside every PrimFunc that loads it.
    """

    def __init__(self, builder: relax.BlockBuilder, name: str, has_fallback: bool) -> None:
        self.builder = builder
        self.name = name
        self.has_fallback = has_fallback
        self.sizes = Sizes(f"{name}_size")
        self.bindings: list[relax.VarBinding] = []
        self.tensors: dict[ir.Var, ir.Expr] = {}
        self.inner: dict[ir.Var, tirx.Stmt] = {}
        self._buffers = 0

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def new_buffer(self, name: str, shape: Sequence[Size], dtype: str) -> ir.Var:
        self._buffers += 1
        extents = [tirx.const(n, "int64") if isinstance(n, int) else n for n in shape]
        return tirx.decl_buffer(extents, dtype, f"{name}_{self._buffers}", layout=None)

    def emit(self, value: ir.Expr, name: str = "lv") -> ir.Var:
        value = self.builder.normalize(value)
        var = relax.Var(name, value.ty)
        self.bindings.append(relax.VarBinding(var, value))
        return var

    def call(
        self,
        name: str,
        nests: Sequence[tirx.Stmt],
        outputs: Sequence[ir.Var],
        first: Sequence[ir.Var] = (),
        attrs: Callable[[list[ir.Var]], dict[str, Any]] | None = None,
    ) -> ir.Var:
        """Calls a new PrimFunc of the nests, and of the inner ones that they need.

        Its parameters are the buffers `first`, the others that it loads, its scalars, and the outputs.
        `attrs` gives its further attributes, from those parameters.
        """
        nests = list(dict.fromkeys(each for nest in nests for each in self._with_inner(nest)))
        loaded = (load.source for load in loads_in(nests) if load.source in self.tensors)
        inputs = list(dict.fromkeys([*first, *loaded]))
        stored = dict.fromkeys(store.buffer for store in nodes_in(nests, tirx.BufferStore))
        inner = [buffer for buffer in stored if buffer not in set(outputs)]
        scalars = self._scalars(nests, [*inputs, *outputs], inner)
        params = [*inputs, *scalars, *outputs]
        func = function_of_nests(params, nests, inner)
        callee = self.builder.add_func(func.with_attr(attrs(params)) if attrs else func, name)
        kinds = [relax.TensorType(list(output.shape), output.dtype) for output in outputs]
        args = [*map(self.tensors.get, inputs), *scalars]
        return self.emit(relax.call_tir(callee, args, kinds if len(kinds) > 1 else kinds[0]), name)

    def _with_inner(self, nest: tirx.Stmt) -> list[tirx.Stmt]:
        needed = dict.fromkeys(self.inner[x.source] for x in loads_in(nest) if x.source in self.inner)
        earlier = [each for other in needed if not other.same_as(nest) for each in self._with_inner(other)]
        return [*earlier, nest]

    def _scalars(self, nests: list[tirx.Stmt], buffers: list[ir.Var], inner: list[ir.Var]) -> list[ir.Var]:
        """The sizes that the nests use, and that are no axis of the buffers."""
        if not self.sizes.variables:
            return []
        used = set(nodes_in([nests, [buffer.shape for buffer in (*buffers, *inner)]], ir.Var))
        axes = {n for buffer in buffers for n in buffer.shape}
        return [var for var in self.sizes.variables.values() if var in used and var not in axes]

    def finish(self, params: Sequence[ir.Var], result: ir.Expr, attrs: dict[str, Any] | None = None) -> None:
        """Adds the function to the module."""
        result = self.emit(result, "result")
        body = relax.SeqExpr([relax.BindingBlock(self.bindings)], result)
        func = relax.Function(list(params), body, result.ty).with_attr("global_symbol", self.name)
        self.builder.add_func(func.with_attr(attrs or {}), self.name)


_current: ContextVar[Function] = ContextVar("the function under construction")


def current() -> Function:
    return _current.get()


def finished(builder: relax.BlockBuilder) -> tvm.IRModule:
    """The module, with its bindings in dataflow blocks, and with each value computed at most once."""
    passes = [
        relax.transform.ConvertToDataflow(min_size=1),
        relax.transform.EliminateCommonSubexpr(),
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
    ]
    return tvm.transform.Sequential(passes)(builder.get())
