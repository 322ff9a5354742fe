"""A group of nodes as one function: its formulas for the rules' estimates, and its PrimFunc."""

import functools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import tvm_ffi
from tvm import ir, s_tir, tirx

from ...compute.computation import Formula
from ...ir.build import substitute
from ...ir.nodes import constant
from ...kernels.bundles import BUNDLE
from ...kernels.writing import function_of_nests
from ..elements import shape_of
from .nodes import Node, buffer_for, hidden_sizes
from .operators import Operator

_MOST_NAMES = 6  # of operators, in a function's name


@dataclass(frozen=True, eq=False)
class Group:
    """Nodes in order. Of the tensors that they make, only `outputs` are stored."""

    nodes: tuple[Node, ...]
    outputs: tuple[ir.Var, ...]
    is_bundle: bool = False

    @functools.cached_property
    def inputs(self) -> list[ir.Expr]:
        own = {var for node in self.nodes for var in node.outputs}
        return list(dict.fromkeys(x for node in self.nodes for x in node.tensors if x not in own))

    @functools.cached_property
    def operators(self) -> list[Operator]:
        return [node.operator for node in self.nodes if node.operator]

    @functools.cached_property
    def reduces(self) -> bool:
        return any(operator.reduces for operator in self.operators)

    @functools.cached_property
    def multiplies(self) -> bool:
        return any(operator.multiplies for operator in self.operators)

    @functools.cached_property
    def is_thin(self) -> bool:
        return any(operator.is_thin for operator in self.operators)

    @property
    def name(self) -> str:
        if len(self.nodes) == 1:
            return self.operators[0].name
        stems = (re.sub(r"\d+$", "", node.operator.name) for node in self.nodes if node.operator)
        return "_".join(["bundled" if self.is_bundle else "fused", *list(dict.fromkeys(stems))[:_MOST_NAMES]])

    @functools.cached_property
    def key(self) -> Hashable:
        """It is equal for groups that have the same function, as those of a model's layers do."""
        numbers = {x: i for i, x in enumerate([*self.inputs, *self.outputs])}
        calls = []
        for node in self.nodes:
            tensors = (numbers.setdefault(x, len(numbers)) for x in (*node.tensors, *node.outputs))
            calls.append((node.operator, *tensors, *map(size_key, node.sizes.values())))
        return self.is_bundle, len(self.inputs), len(self.outputs), *calls


def size_key(size: ir.Expr) -> Hashable:
    return (tvm_ffi.structural_hash(size),) if constant(size) is None else int(size)


def of_nodes(nodes: Sequence[Node]) -> Group:
    """The group that stores only what its last node makes."""
    return Group(tuple(nodes), tuple(nodes[-1].outputs))


class Body:
    """A group with a buffer for each tensor. Its shapes are in the graph's own sizes."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.buffers: dict[ir.Expr, ir.Var] = {}
        taken: set[str] = set()
        for node in group.nodes:
            for param, tensor in node.arguments:
                if tensor not in self.buffers and shape_of(tensor) is not None:
                    name = f"{param.name}_{len(taken)}" if param.name in taken else param.name
                    self.buffers[tensor] = buffer_for(tensor, name)
                    taken.add(name)
        self.params = [self.buffers[x] for x in (*group.inputs, *group.outputs)]

    def _meanings(
        self, node: Node, params: Sequence[ir.Var], inner: Sequence[ir.Var]
    ) -> dict[ir.Var, ir.Expr]:
        """What stands for each variable of the node's function, or of a copy of that with these `params`."""
        known = {}
        for param, (old, arg) in zip(params, node.arguments, strict=True):
            known[param] = self.buffers.get(arg, arg)
            if tirx.is_buffer_var(param):
                pairs = zip(param.shape, old.shape, strict=True)
                known |= {n: node.sizes[size] for n, size in pairs if isinstance(n, ir.Var)}
        for buffer in inner:
            shape = substitute(list(buffer.shape), known)
            known[buffer] = tirx.decl_buffer(shape, buffer.dtype, buffer.name, layout=None)
        return known

    @functools.cached_property
    def formulas(self) -> list[Formula]:
        formulas = []
        stored = set(self.params)
        for node, operator in zip(self.group.nodes, self.group.operators, strict=True):
            inner = [formula.target.source for formula in operator.formulas if not formula.is_output]
            known = self._meanings(node, operator.params, inner)
            for formula in operator.formulas:
                target, value = substitute([formula.target, formula.value], known)
                new = replace(formula, target=target, value=value, is_output=target.source in stored)
                if node.sizes:
                    axes, reduced = (_sized(each, known) for each in (formula.axes, formula.reduced))
                    new = replace(new, axes=axes, reduced=reduced)
                formulas.append(new)
        return formulas

    @functools.cached_property
    def sizes(self) -> list[ir.Var]:
        """Those that its function takes as scalars."""
        return hidden_sizes(self.params, self.formulas) if any(n.sizes for n in self.group.nodes) else []

    def function(self, in_place: Sequence[ir.Var] = ()) -> tirx.PrimFunc:
        """Its parameters are the inputs, the outputs `in_place`, the sizes, and the other outputs."""
        nests, inner = [], []
        for node, operator in zip(self.group.nodes, self.group.operators, strict=True):
            func = s_tir.renew_defs(operator.func)
            root = func.body.block
            known = self._meanings(node, func.params, root.alloc_buffers)
            nests.append(substitute(root.body, known))
            inner += [known[buffer] for buffer in root.alloc_buffers]
            inner += [self.buffers[x] for x in node.outputs if x not in set(self.group.outputs)]
        given = [self.buffers[x] for x in (*self.group.inputs, *in_place)]
        new = [self.buffers[x] for x in self.group.outputs if x not in set(in_place)]
        func = function_of_nests([*given, *self.sizes, *new], nests, inner)
        return func.with_attr(BUNDLE, True) if self.group.is_bundle else func


def _sized(axes: dict[ir.Var, ir.Expr], known: dict[ir.Var, ir.Expr]) -> dict[ir.Var, ir.Expr]:
    return {var: substitute(extent, known) for var, extent in axes.items()}
