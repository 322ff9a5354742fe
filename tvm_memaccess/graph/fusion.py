"""Fuses the functions that Relax has left apart, wherever one rule takes them together.

Relax ends a function at each reduction and at each tensor with several users. So a norm that is spelled out,
or a residual and its norm, would go through DRAM between its steps. It also puts nothing before a
matmul, so a weight would be transposed or unpacked on every call, and nothing after one past a reshape.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import tvm
from tvm import ir, relax, s_tir, tirx
from tvm.target import Target

from ..compute.computation import Computation
from ..core.decisions import Refusal
from ..core.options import module_options
from ..ir.build import mapped, substitute
from ..ir.nodes import bodies_of, name_of, nodes_in, root_annotations
from ..kernels.accumulators import with_wide_sums, without_unit_reductions
from ..kernels.fusing import fits_one_kernel, is_memory_bound, only_casts, reuses
from ..kernels.matmul.fusing import uncoalesced_params
from ..kernels.matmul.match import own_axes
from ..kernels.reading import read_computation
from ..kernels.writing import function_of_nests
from .dlight_checks import as_reshape
from .elements import may_fuse
from .operators import OPAQUE

_MOST_CALLS = 16

Group = tuple[int, ...]  # the positions of its bindings, in order


def with_memory_bound_fused(mod: tvm.IRModule, target: Target, may_use_rings: bool) -> tvm.IRModule:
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
    """Caches what is known of a module's PrimFuncs. Models repeat them, so each is looked at once."""

    def __init__(self, mod: tvm.IRModule, target: Target, may_use_rings: bool) -> None:
        self.mod = mod
        self.target = target
        self.may_use_rings = may_use_rings
        self.builder = relax.BlockBuilder(mod)
        self.merged: dict[tuple, tirx.PrimFunc | None] = {}
        self.replaced: set[ir.GlobalVar] = set()
        self.read = functools.cache(self._read)
        self.is_view = functools.cache(self._is_view)
        self.memory_bound = functools.cache(self._memory_bound)
        self.slow_params = functools.cache(self._slow_params)

    def _read(self, func: ir.BaseFunc) -> Computation | None:
        """The function's computation, if it may be fused."""
        if not may_fuse(func) or root_annotations(func) or not all(map(tirx.is_buffer_var, func.params)):
            return None
        try:
            computation = read_computation(with_wide_sums(without_unit_reductions(func)), self.target)
        except Refusal:
            return None
        tf32 = computation.may_use_tf32 or module_options(self.mod).tf32
        return replace(computation, may_use_rings=self.may_use_rings, may_use_tf32=tf32)

    def _slow_params(self, func: tirx.PrimFunc) -> set[int] | None:
        """The positions of the parameters that the matmul rule reads slowly. None if it declines."""
        computation = self.read(func)
        slow = uncoalesced_params(computation) if computation else None
        return None if slow is None else {i for i, param in enumerate(func.params) if param in slow}

    def _is_view(self, name: ir.GlobalVar) -> bool:
        func = self.mod[name]
        return isinstance(func, tirx.PrimFunc) and as_reshape(func, self.target) is not None

    def _memory_bound(self, name: ir.GlobalVar) -> Computation | None:
        """The function's computation, if it is bound by memory, and is no mere view."""
        computation = self.read(self.mod[name])
        is_worth = computation and is_memory_bound(computation) and not self.is_view(name)
        return computation if is_worth else None


class _Block:
    def __init__(self, block: relax.DataflowBlock, functions: _Functions) -> None:
        self.block = block
        self.functions = functions
        self.bindings = list(block.bindings)
        self.calls = {i: b.value for i, b in enumerate(self.bindings) if _is_plain_call(b)}
        self.made_at = {self.bindings[i].var: i for i in self.calls}
        self.users: dict[ir.Var, set[int]] = defaultdict(set)
        for i, binding in enumerate(self.bindings):
            for var in nodes_in(binding.value, ir.Var):
                self.users[var].add(i)
        self.groups: dict[int, Group] = {i: (i,) for i in self.calls}
        self.in_matmuls: set[int] = set()

    def _memory_bound(self, i: int) -> Computation | None:
        is_free = i in self.calls and i not in self.in_matmuls
        return self.functions.memory_bound(self.calls[i].args[0]) if is_free else None

    def _computation(self, i: int) -> Computation | None:
        return self.functions.read(self.functions.mod[self.calls[i].args[0]]) if i in self.calls else None

    def _multiplies(self, i: int) -> bool:
        computation = self._computation(i)
        return bool(computation and any(any(own_axes(formula)) for formula in computation.formulas))

    def _only_maps(self, i: int) -> bool:
        """Whether the call reduces nothing, is no mere view, and has joined no matmul."""
        computation = self._computation(i)
        if not computation or i in self.in_matmuls or any(f.combine for f in computation.formulas):
            return False
        return not self.functions.is_view(self.calls[i].args[0])

    def _slow(self, group: Group) -> set[ir.Expr] | None:
        """The tensors that the matmul rule would access slowly. None unless it takes the group."""
        func = self._function(group) if len(group) > 1 else self.functions.mod[self.calls[group[0]].args[0]]
        if func is None or (slow := self.functions.slow_params(func)) is None:
            return None
        own = [*self.calls[group[0]].args[1].fields, self.bindings[group[0]].var]
        tensors = [*self._arguments(group), *self._results(group)] if len(group) > 1 else own
        return {tensors[i] for i in slow}

    def _around_a_matmul(self, group: Group) -> Iterator[tuple[Group, bool]]:
        """The calls that might join the matmul, and whether they come before it."""
        casts = []
        for x in self._arguments(group):
            i = self.made_at.get(x, -1)
            if not isinstance(x, relax.DataflowVar) or i not in self.calls or not self.users[x] <= set(group):
                continue
            if self._is_gated_pair(group, i):
                yield self.groups[i], False
            elif self._only_maps(i):
                yield self.groups[i], True
                if only_casts(self._computation(i)):  # type: ignore[arg-type]
                    casts.append(i)
        if len(casts) > 1:  # Tensor cores need both factors narrow.
            yield tuple(sorted(casts)), True
        for x in self._results(group):
            if isinstance(x, relax.DataflowVar) and len(self.users[x]) == 1:
                (i,) = self.users[x]
                if self._is_gated_pair(group, i):
                    yield self.groups[i], False
                elif self._only_maps(i):
                    yield (i,), False

    def _is_gated_pair(self, group: Group, i: int) -> bool:
        """Whether call `i` belongs to another matmul that shares an input with the group."""
        return i in self.in_matmuls and bool({*self._arguments(group)} & {*self._arguments(self.groups[i])})

    def _grown_matmul(self, group: Group) -> Group | None:
        for others, are_before in self._around_a_matmul(group):
            union = tuple(sorted({*group, *others}))
            if self._may_join(union) and (slow := self._slow(union)) is not None:
                before = self._slow(group) or set()
                if len(others) > 1:
                    before |= self._slow(others) or set()
                if slow <= before and not (are_before and slow & set(self._arguments(others))):
                    return union
        return None

    def _may_join(self, union: Group) -> bool:
        """Whether the calls can all move to the place of the last: no other before it needs a result."""
        waiting = {user for i in union for user in self.users[self.bindings[i].var] if user < union[-1]}
        return len(union) <= _MOST_CALLS and waiting <= set(union)

    def _reduces(self, group: Group) -> bool:
        return any(formula.combine for i in group for formula in self._memory_bound(i).formulas)  # type: ignore[union-attr]

    def _arguments(self, group: Group) -> list[ir.Expr]:
        own = {self.bindings[i].var for i in group}
        operands = (x for i in group for x in self.calls[i].args[1].fields)
        return [x for x in dict.fromkeys(operands) if x not in own]

    def _results(self, group: Group) -> list[ir.Var]:
        variables = (self.bindings[i].var for i in group)
        return [v for v in variables if not isinstance(v, relax.DataflowVar) or self.users[v] - set(group)]

    def _reused(self, group: Group) -> set[ir.Expr]:
        """The tensors whose elements the group reads more than once."""
        reused = set()
        for i in group:
            if computation := self._memory_bound(i):
                name, args = self.calls[i].args
                pairs = zip(args.fields, self.functions.mod[name].params, strict=False)
                reused |= {x for x, param in pairs if reuses(computation, param)}
        return reused

    def _neighbours(self, group: Group) -> list[Group]:
        """The groups that make what this one reads, or that reduce what it reduces."""
        reused = self._reused(group)
        found: dict[Group, None] = {}
        for x in self._arguments(group):
            i = self.made_at.get(x, -1)
            if producer := self._memory_bound(i):
                is_cheap = self.groups[i] == (i,) and only_casts(producer)
                if x not in reused or is_cheap or self._reduces(self.groups[i]):
                    found[self.groups[i]] = None
            if x not in reused and self._reduces(group):
                earlier = (user for user in sorted(self.users[x]) if user < group[-1])
                siblings = (self.groups[user] for user in earlier if self._memory_bound(user))
                found |= {other: None for other in siblings if other != group and self._reduces(other)}
        return list(found)

    def _grown(self, group: Group) -> Group | None:
        """Tries to add one neighbouring group, then a neighbour together with its neighbours.

        Returns the first union that fits one kernel, or None.
        """
        near = self._neighbours(group)
        for others in [*([other] for other in near), *([other, *self._neighbours(other)] for other in near)]:
            union = tuple(sorted({*group, *(i for other in others for i in other)}))
            computation = self._may_join(union) and self.functions.read(self._function(union))
            if computation and fits_one_kernel(computation):
                return union
        return None

    def _function(self, group: Group) -> tirx.PrimFunc | None:
        tensors = [*self._arguments(group), *self._results(group)]
        inner = [self.bindings[i].var for i in group if self.bindings[i].var not in set(tensors)]
        number = {x: n for n, x in enumerate([*tensors, *inner])}
        operands = {i: [*self.calls[i].args[1].fields, self.bindings[i].var] for i in group}
        calls = [(self.calls[i].args[0], operands[i]) for i in group]
        key = len(tensors), tuple(str(x.ty) for x in number), *((f, *map(number.get, xs)) for f, xs in calls)
        if key not in self.functions.merged:
            funcs = [(self.functions.mod[name], xs) for name, xs in calls]
            self.functions.merged[key] = _merged(funcs, tensors, inner)
        return self.functions.merged[key]

    def fused(self) -> relax.DataflowBlock:
        for i in filter(self._multiplies, self.calls):
            while group := self._grown_matmul(self.groups[i]):
                self.groups |= dict.fromkeys(group, group)
                self.in_matmuls.update(group)
            if self._memory_bound(i) is None:
                self.in_matmuls.add(i)
        for i in self.calls:
            has_company = any(x in self.made_at or len(self.users[x]) > 1 for x in self._arguments((i,)))
            while has_company and self._memory_bound(i) and (group := self._grown(self.groups[i])):
                self.groups |= dict.fromkeys(group, group)
        bindings = []
        for i in range(len(self.bindings)):
            group = self.groups.get(i, (i,))
            if len(group) == 1:
                bindings += self._as_a_view(i)
            elif i == group[-1]:
                bindings += self._call(group)
        is_unchanged = list(map(id, bindings)) == list(map(id, self.bindings))
        return self.block if is_unchanged else relax.DataflowBlock(bindings)

    def _as_a_view(self, i: int) -> list[relax.Binding]:
        """Relax copies a reshape that is a block's result, but not one that is then bound to it."""
        binding = self.bindings[i]
        call = self.calls.get(i)
        if call is None or isinstance(binding.var, relax.DataflowVar) or len(call.args[1].fields) != 1:
            return [binding]
        (source,) = call.args[1].fields
        is_inner = isinstance(source, relax.DataflowVar) and source in self.made_at
        if not is_inner or self.users[source] != {i}:
            return [binding]
        producer = self.calls[self.made_at[source]]
        if not self.functions.is_view(call.args[0]) or self.functions.is_view(producer.args[0]):
            return [binding]
        view = relax.DataflowVar("view", binding.var.ty)
        return [relax.VarBinding(view, call), relax.VarBinding(binding.var, view)]

    def _call(self, group: Group) -> list[relax.VarBinding]:
        names = [self.calls[i].args[0] for i in group]
        results = self._results(group)
        self.functions.replaced.update(names)
        name = "_".join(["fused", *(str(each.name_hint).removeprefix("fused_") for each in names)])
        callee = self.functions.builder.add_func(self._function(group), name)
        call = relax.call_tir(callee, self._arguments(group), [result.ty for result in results])
        if len(results) == 1:
            return [relax.VarBinding(results[0], call)]
        whole = relax.DataflowVar("results", relax.TupleType([result.ty for result in results]))
        items = [relax.VarBinding(x, relax.TupleGetItem(whole, n)) for n, x in enumerate(results)]
        return [relax.VarBinding(whole, call), *items]


def _is_plain_call(binding: relax.Binding) -> bool:
    """Whether it calls a PrimFunc with tensors of known shapes, and gets one."""
    call = binding.value
    if not isinstance(binding, relax.VarBinding) or name_of(call) != "relax.call_tir" or len(call.args) > 2:
        return False
    tensors = [binding.var, *getattr(call.args[1], "fields", [call.args[1]])]
    return all(hasattr(getattr(x.ty, "shape", None), "values") for x in tensors)


def _merged(
    calls: list[tuple[tirx.PrimFunc, list[ir.Expr]]], params: list[ir.Expr], inner: list[ir.Var]
) -> tirx.PrimFunc | None:
    """One PrimFunc that runs the calls in order. None if its parameters' shapes do not define every size."""
    shapes = {x: list(x.ty.shape.values) for x in (*params, *inner)}
    sizes = set(nodes_in(list(shapes.values()), ir.Var))
    if not sizes <= {n for x in params for n in shapes[x] if isinstance(n, ir.Var)}:
        return None
    buffers: dict[ir.Expr, ir.Var] = {}
    nests, own = [], []
    for func, tensors in calls:
        func = s_tir.renew_defs(func)
        known: dict[ir.Var, ir.Expr] = {}
        for param, x in zip(func.params, tensors, strict=True):
            if len(param.shape) != len(shapes[x]) or param.dtype != x.ty.dtype.dtype:
                return None
            is_taken = param.name in {buffer.name for buffer in buffers.values()}
            name = f"{param.name}_{len(buffers)}" if is_taken else param.name
            known[param] = buffers.setdefault(x, tirx.decl_buffer(shapes[x], param.dtype, name, layout=None))
            extents = zip(param.shape, shapes[x], strict=True)
            known |= {n: size.astype(n.ty.dtype) for n, size in extents if isinstance(n, ir.Var)}
        root = substitute(func.body.block, known)
        nests.append(root.body)
        own += root.alloc_buffers
    merged = function_of_nests([buffers[x] for x in params], nests, [*own, *(buffers[x] for x in inner)])
    return merged.with_attr("op_pattern", OPAQUE)
