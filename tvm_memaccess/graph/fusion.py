"""Fuses the functions that Relax has left apart, wherever one rule takes them together.

Relax ends a function at each reduction and at each tensor with several users. So a norm that is spelled out,
or a residual and its norm, would go through DRAM between its steps. It also puts nothing before a
matmul, so a weight would be transposed or unpacked on every call, and nothing after one past a reshape.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tvm
from tvm import ir, relax, s_tir, tirx

from ..core.decisions import Refusal
from ..ir.build import mapped, substitute
from ..ir.nodes import bodies_of, name_of, nodes_in, root_annotations
from ..kernels.accumulators import with_wide_sums, without_unit_reductions
from ..kernels.computation import Computation
from ..kernels.fusing import is_memory_bound, is_one_stream, only_casts, reuses
from ..kernels.matmul.fusing import badly_read
from ..kernels.matmul.match import own_axes
from ..kernels.reading import read_computation
from ..kernels.writing import function_of_nests
from .dlight_checks import is_reshape
from .elements import may_fuse
from .operators import OPAQUE

_MOST_CALLS = 16

Group = tuple[int, ...]  # the positions of its bindings, in order


def with_streams_fused(mod: tvm.IRModule, target: Any, may_use_rings: bool) -> tvm.IRModule:
    functions = _Functions(mod, target, may_use_rings)
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            fuse = (relax.DataflowBlock, lambda block: _Block(block, functions).fused())
            functions.builder.update_func(name, mapped(func, fuse))
    if not functions.replaced:
        return functions.builder.get()
    mod = relax.transform.Normalize()(functions.builder.get())
    used = set(nodes_in(bodies_of(mod), ir.GlobalVar))
    for name in functions.replaced - used:
        del mod[name]
    return mod


class _Functions:
    """What is known of a module's PrimFuncs. Models repeat them, so each is looked at once."""

    def __init__(self, mod: tvm.IRModule, target: Any, may_use_rings: bool) -> None:
        self.mod, self.target, self.builder = mod, target, relax.BlockBuilder(mod)
        self.may_use_rings = may_use_rings
        self.merged: dict[Any, tirx.PrimFunc | None] = {}
        self.replaced: set[ir.GlobalVar] = set()
        self.read, self.is_view = functools.cache(self._read), functools.cache(self._is_view)
        self.stream, self.badly_read = functools.cache(self._stream), functools.cache(self._badly_read)

    def _read(self, func: Any) -> Computation | None:
        """The function's computation, if it may be fused."""
        if not may_fuse(func) or root_annotations(func) or not all(map(tirx.is_buffer_var, func.params)):
            return None
        try:
            computation = read_computation(with_wide_sums(without_unit_reductions(func)), self.target)
        except Refusal:
            return None
        return replace(computation, may_use_rings=self.may_use_rings)

    def _badly_read(self, func: tirx.PrimFunc) -> set[int] | None:
        """The positions of the parameters that the matmul rule reads slowly. None if it declines."""
        slow = badly_read(computation) if (computation := self.read(func)) else None
        return None if slow is None else {i for i, param in enumerate(func.params) if param in slow}

    def _is_view(self, name: ir.GlobalVar) -> bool:
        return isinstance(self.mod[name], tirx.PrimFunc) and is_reshape(self.mod[name], self.target)

    def _stream(self, name: ir.GlobalVar) -> Computation | None:
        """The function's computation, if it is bound by memory, and is no mere view."""
        computation = self.read(self.mod[name])
        is_worth = computation and is_memory_bound(computation) and not self.is_view(name)
        return computation if is_worth else None


class _Block:
    def __init__(self, block: relax.DataflowBlock, functions: _Functions) -> None:
        self.block, self.functions, self.bindings = block, functions, list(block.bindings)
        self.calls = {i: b.value for i, b in enumerate(self.bindings) if _is_plain_call(b)}
        self.made_at = {self.bindings[i].var: i for i in self.calls}
        self.users: dict[ir.Var, set[int]] = defaultdict(set)
        for i, binding in enumerate(self.bindings):
            for var in nodes_in(binding.value, ir.Var):
                self.users[var].add(i)
        self.groups: dict[int, Group] = {i: (i,) for i in self.calls}
        self.in_matmuls: set[int] = set()

    def _stream(self, i: int) -> Computation | None:
        is_free = i in self.calls and i not in self.in_matmuls
        return self.functions.stream(self.calls[i].args[0]) if is_free else None

    def _computation(self, i: int) -> Computation | None:
        return self.functions.read(self.functions.mod[self.calls[i].args[0]]) if i in self.calls else None

    def _multiplies(self, i: int) -> bool:
        computation = self._computation(i)
        return bool(computation and any(any(own_axes(formula)) for formula in computation.formulas))

    def _only_maps(self, i: int) -> bool:
        computation = self._computation(i)
        return bool(
            computation and i not in self.in_matmuls and not any(f.combine for f in computation.formulas)
        )

    def _slow(self, group: Group) -> set[Any] | None:
        """The tensors that the matmul rule would access slowly. None unless it takes the group."""
        func = self._function(group) if group[1:] else self.functions.mod[self.calls[group[0]].args[0]]
        if func is None or (slow := self.functions.badly_read(func)) is None:
            return None
        own = [*self.calls[group[0]].args[1].fields, self.bindings[group[0]].var]
        tensors = [*self._arguments(group), *self._results(group)] if group[1:] else own
        return {tensors[i] for i in slow}

    def _around_a_matmul(self, group: Group) -> Iterator[tuple[Group, bool]]:
        """The calls that might join the matmul, and whether they come before it."""
        casts: Group = ()
        for x in self._arguments(group):
            i = self.made_at.get(x, -1)
            if isinstance(x, relax.DataflowVar) and i in self.calls and self.users[x] <= set(group):
                is_pair = i in self.in_matmuls and self._share_an_input(group, self.groups[i])
                if is_pair or (self._only_maps(i) and not self.functions.is_view(self.calls[i].args[0])):
                    yield self.groups[i], not is_pair
                    casts += (i,) * (not is_pair and only_casts(self._computation(i)))  # type: ignore[arg-type]
        yield from [(tuple(sorted(casts)), True)] * (len(casts) > 1)  # Tensor cores need both factors narrow.
        for x in self._results(group):
            if not isinstance(x, relax.DataflowVar) or len(self.users[x]) != 1:
                continue
            if (i := min(self.users[x])) in self.in_matmuls:
                yield from [(self.groups[i], False)] * self._share_an_input(group, self.groups[i])
            elif self._only_maps(i) and not self.functions.is_view(self.calls[i].args[0]):
                yield (i,), False

    def _share_an_input(self, group: Group, other: Group) -> bool:
        return not set(self._arguments(group)).isdisjoint(self._arguments(other))

    def _grown_matmul(self, group: Group) -> Group | None:
        for others, are_before in self._around_a_matmul(group):
            union = tuple(sorted({*group, *others}))
            if self._may_join(union) and (slow := self._slow(union)) is not None:
                before = (self._slow(group) or set()) | (
                    self._slow(others) or set() if len(others) > 1 else set()
                )
                if slow <= before and not (are_before and slow & set(self._arguments(others))):
                    return union
        return None

    def _may_join(self, union: Group) -> bool:
        """They all move to the place of the last, so nothing before that may need their results."""
        waiting = {user for i in union for user in self.users[self.bindings[i].var] if user < union[-1]}
        return len(union) <= _MOST_CALLS and waiting <= set(union)

    def _reduces(self, group: Group) -> bool:
        return any(formula.combine for i in group for formula in self._stream(i).formulas)  # type: ignore[union-attr]

    def _arguments(self, group: Group) -> list[Any]:
        own = {self.bindings[i].var for i in group}
        return [
            x for x in dict.fromkeys(x for i in group for x in self.calls[i].args[1].fields) if x not in own
        ]

    def _results(self, group: Group) -> list[ir.Var]:
        variables = (self.bindings[i].var for i in group)
        return [v for v in variables if not isinstance(v, relax.DataflowVar) or self.users[v] - set(group)]

    def _streamed(self, group: Group) -> Iterator[tuple[Any, bool]]:
        """Each argument, and whether the group reads each of its elements only once."""
        reused = set()
        for i in group:
            computation, (name, args) = self._stream(i), self.calls[i].args
            pairs = zip(args.fields, self.functions.mod[name].params, strict=False)
            reused |= {x for x, param in pairs if computation and reuses(computation, param)}
        return ((x, x not in reused) for x in self._arguments(group))

    def _neighbours(self, group: Group) -> list[Group]:
        """The groups that make what this one reads, or that reduce what it reduces."""
        found: dict[Group, None] = {}
        for x, once in self._streamed(group):
            producer = self._stream(i := self.made_at.get(x, -1))
            is_cheap = producer and self.groups[i] == (i,) and only_casts(producer)
            if producer and (once or is_cheap or self._reduces(self.groups[i])):
                found[self.groups[i]] = None
            others = self.users[x] if once and self._reduces(group) else ()
            siblings = (self.groups[i] for i in sorted(others) if i < group[-1] and self._stream(i))
            found |= {other: None for other in siblings if other != group and self._reduces(other)}
        return list(found)

    def _grown(self, group: Group) -> Group | None:
        """The group with one neighbour, or with one and all of its own, if that gives one kernel."""
        near = self._neighbours(group)
        for others in [*([other] for other in near), *([other, *self._neighbours(other)] for other in near)]:
            union = tuple(sorted({*group, *(i for other in others for i in other)}))
            computation = self._may_join(union) and self.functions.read(self._function(union))
            if computation and is_one_stream(computation):
                return union
        return None

    def _function(self, group: Group) -> tirx.PrimFunc | None:
        tensors = [*self._arguments(group), *self._results(group)]
        inner = [self.bindings[i].var for i in group if self.bindings[i].var not in set(tensors)]
        number = {x: n for n, x in enumerate([*tensors, *inner])}
        calls = [
            (self.calls[i].args[0], [*self.calls[i].args[1].fields, self.bindings[i].var]) for i in group
        ]
        key = len(tensors), tuple(str(x.ty) for x in number), *((f, *map(number.get, xs)) for f, xs in calls)
        if key not in self.functions.merged:
            self.functions.merged[key] = _merged(
                [(self.functions.mod[f], xs) for f, xs in calls], tensors, inner
            )
        return self.functions.merged[key]

    def fused(self) -> relax.DataflowBlock:
        for i in filter(self._multiplies, self.calls):
            while group := self._grown_matmul(self.groups[i]):
                self.groups |= dict.fromkeys(group, group)
                self.in_matmuls.update(group)
            self.in_matmuls.update([i] * (self._stream(i) is None))
        for i in self.calls:
            has_company = any(x in self.made_at or len(self.users[x]) > 1 for x in self._arguments((i,)))
            while has_company and self._stream(i) and (group := self._grown(self.groups[i])):
                self.groups |= dict.fromkeys(group, group)
        bindings = []
        for i in range(len(self.bindings)):
            if len(group := self.groups.get(i, (i,))) == 1:
                bindings += self._as_a_view(i)
            elif i == group[-1]:
                bindings += self._call(group)
        return (
            self.block
            if list(map(id, bindings)) == list(map(id, self.bindings))
            else relax.DataflowBlock(bindings)
        )

    def _as_a_view(self, i: int) -> list[Any]:
        """Relax copies a reshape that is a block's result, but not one that is then bound to it."""
        binding, call = self.bindings[i], self.calls.get(i)
        if call is None or isinstance(binding.var, relax.DataflowVar) or len(call.args[1].fields) != 1:
            return [binding]
        (source,), functions = call.args[1].fields, self.functions
        is_spare = (
            isinstance(source, relax.DataflowVar) and source in self.made_at and self.users[source] == {i}
        )
        if (
            not is_spare
            or not functions.is_view(call.args[0])
            or functions.is_view(self.calls[self.made_at[source]].args[0])
        ):
            return [binding]
        return [
            relax.VarBinding(view := relax.DataflowVar("view", binding.var.ty), call),
            relax.VarBinding(binding.var, view),
        ]

    def _call(self, group: Group) -> list[relax.VarBinding]:
        names, results = [self.calls[i].args[0] for i in group], self._results(group)
        self.functions.replaced.update(names)
        name = "_".join(["fused", *(str(each.name_hint).removeprefix("fused_") for each in names)])
        callee = self.functions.builder.add_func(self._function(group), name)
        call = relax.call_tir(callee, self._arguments(group), [result.ty for result in results])
        if len(results) == 1:
            return [relax.VarBinding(results[0], call)]
        whole = relax.DataflowVar("results", relax.TupleType([result.ty for result in results]))
        return [
            relax.VarBinding(whole, call),
            *(relax.VarBinding(x, relax.TupleGetItem(whole, n)) for n, x in enumerate(results)),
        ]


def _is_plain_call(binding: Any) -> bool:
    """Whether it calls a PrimFunc with tensors of known shapes, and gets one."""
    call = binding.value
    if not isinstance(binding, relax.VarBinding) or name_of(call) != "relax.call_tir" or len(call.args) > 2:
        return False
    tensors = [binding.var, *getattr(call.args[1], "fields", [call.args[1]])]
    return all(hasattr(getattr(x.ty, "shape", None), "values") for x in tensors)


def _merged(
    calls: list[tuple[tirx.PrimFunc, list[Any]]], params: list[Any], inner: list[Any]
) -> tirx.PrimFunc | None:
    """The functions one after another, on a buffer for each tensor. None if a size would be unknown in it."""
    shapes = {x: list(x.ty.shape.values) for x in (*params, *inner)}
    sizes = set(nodes_in(list(shapes.values()), ir.Var))
    if not sizes <= {n for x in params for n in shapes[x] if isinstance(n, ir.Var)}:
        return None
    buffers: dict[Any, ir.Var] = {}
    nests, own = [], []
    for func, tensors in calls:
        func, known = s_tir.renew_defs(func), dict[ir.Var, ir.Expr]()
        for param, x in zip(func.params, tensors, strict=True):
            if len(param.shape) != len(shapes[x]) or param.dtype != x.ty.dtype.dtype:
                return None
            name = (
                f"{param.name}_{len(buffers)}"
                if param.name in {b.name for b in buffers.values()}
                else param.name
            )
            known[param] = buffers.setdefault(x, tirx.decl_buffer(shapes[x], param.dtype, name, layout=None))
            known |= {
                n: m.astype(n.ty.dtype)
                for n, m in zip(param.shape, shapes[x], strict=True)
                if isinstance(n, ir.Var)
            }
        root = substitute(func.body.block, known)
        nests.append(root.body)
        own += root.alloc_buffers
    merged = function_of_nests([buffers[x] for x in params], nests, [*own, *(buffers[x] for x in inner)])
    return merged.with_attr("op_pattern", OPAQUE)
