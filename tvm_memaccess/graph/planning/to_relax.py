"""Writes planned groups as Relax's bindings, with a PrimFunc for each."""

from collections.abc import Hashable, Iterable

from tvm import ir, relax

from .groups import Body, Group
from .nodes import Graph


class Writer:
    """Adds the functions to `builder`'s module.

    Attributes:
        names: Of the function that each written group calls.
    """

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self.builder = builder
        self.names: dict[Group, str] = {}
        self._callees: dict[Hashable, tuple[ir.GlobalVar, list[ir.Var]]] = {}

    def bindings(self, graph: Graph, groups: list[Group]) -> list[relax.Binding]:
        bindings: list[relax.Binding] = []
        bound: set[ir.Var] = set()

        def bind_views(tensors: Iterable[ir.Expr]) -> None:
            for view in (view for tensor in tensors for view in graph.views_to(tensor)):
                if (var := view.outputs[0]) not in bound:
                    bound.add(var)
                    bindings.extend(self._view(view.inputs[0], var))

        for group in groups:
            bind_views(group.inputs)
            bindings += self._call(group)
        bind_views(var for node in graph.nodes for var in node.outputs if var in graph.escaping)
        return bindings

    def _view(self, source: ir.Expr, result: ir.Var) -> list[relax.Binding]:
        return [relax.VarBinding(result, self.builder.normalize(relax.op.reshape(source, result.ty.shape)))]

    def _call(self, group: Group) -> list[relax.Binding]:
        first, *others = group.nodes
        if not others and first.bindings:
            self.names[group] = first.operator.name if first.operator else ""
            return first.bindings
        updated = {node.outputs[0]: node.before for node in group.nodes if node.before is not None}
        if (key := (group.key, *(x in updated for x in group.outputs))) not in self._callees:
            body = Body(group)
            self._callees[key] = self.builder.add_func(body.function(list(updated)), group.name), body.sizes
        callee, sizes = self._callees[key]
        self.names[group] = str(callee.name_hint)
        args = [*group.inputs, *updated.values(), *sizes]
        kinds = [x.ty for x in group.outputs]
        if updated:
            places = {x: len(group.inputs) + i for i, x in enumerate(updated)}
            call = relax.call_tir_inplace(callee, args, [places.get(x, -1) for x in group.outputs], kinds)
        else:
            call = relax.call_tir(callee, args, kinds)
        call = self.builder.normalize(call)
        if len(kinds) == 1:
            return [relax.VarBinding(group.outputs[0], call)]
        whole = relax.DataflowVar("results", relax.TupleType(kinds))
        items = [relax.VarBinding(x, relax.TupleGetItem(whole, i)) for i, x in enumerate(group.outputs)]
        return [relax.VarBinding(whole, call), *items]
