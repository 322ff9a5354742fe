"""`ma.from_torch`: translates what `torch.export` traces into one Relax function."""

import inspect
import warnings
from typing import Any

import torch
import tvm
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from tvm import ir, relax

from ..compute.computation import HINTS
from ..core.errors import MemaccessError, describe
from .decompositions import decompositions, is_random
from .function import Function, current, finished
from .patterns import as_formula
from .preparing import prepare
from .scalars import Unsupported, type_name
from .table import TABLE, tensors_in, translated, why_foreign
from .triage import source_line
from .values import Stored, Value, extents, filled, has_none, with_shape


class _AsModule(torch.nn.Module):
    """Wraps a callable. `torch.export` needs a signature for `dynamic_shapes`, and a builtin has none."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function
        if not inspect.isfunction(function):
            self.forward = lambda *args, **named: function(*args, **named)


def exported(model: Any, inputs: tuple[Any, ...], named: dict[str, Any], dynamic_shapes: Any) -> Any:
    table = torch.export.default_decompositions()
    for operator in [operator for operator in table if operator in TABLE]:
        table.pop(operator)
    table.update(decompositions())
    model = model if isinstance(model, torch.nn.Module) else _AsModule(model)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # which torch gives about its own code
            program = torch.export.export(model, inputs, named, dynamic_shapes=dynamic_shapes, strict=False)
            program = program.run_decompositions(table)
    except Exception as error:
        raise MemaccessError(f"torch.export cannot trace the model ({describe(error)}).") from error
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise MemaccessError(f"The model changes {spec.target} in place. Use a copy, or call its eval().")
    return program


def as_relax(program: torch.export.ExportedProgram) -> tvm.IRModule:
    builder = relax.BlockBuilder()
    function = Function(builder, "main", has_fallback=False)
    weights = program.state_dict | program.constants
    module = program.graph_module
    prepare(module)
    params: list[relax.Var] = []
    arguments: list[Any] = []
    with function.as_current():
        placeholders = module.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            like = node.meta["val"]
            if not isinstance(like, torch.Tensor):
                arguments.append(None)
            elif spec.kind == InputKind.USER_INPUT:
                shape = list(map(function.sizes.of, like.shape))
                dtype = type_name(like.dtype)
                params.append(relax.Var(node.name, relax.TensorType(extents(shape), dtype)))
                arguments.append(filled(shape, 0, dtype) if has_none(shape) else Stored(params[-1]))
            else:
                arguments.append(_constant(weights[spec.target]))
        results = _results(module, arguments)
    axes = {n for param in params for n in param.ty.shape.values}
    for meaning, var in function.sizes.variables.items():
        if var not in axes:
            raise MemaccessError(
                f"The model needs the value of {meaning}, which is no axis of an input. "
                "Make that size static in dynamic_shapes."
            )
    function.finish(params, results[0] if len(results) == 1 else relax.Tuple(results))
    mod = finished(builder)
    return mod.with_attr(HINTS, function.sizes.hints) if function.sizes.hints else mod


def _constant(tensor: torch.Tensor) -> Value:
    if why := why_foreign(tensor):
        raise MemaccessError(f"Cannot import the model's weights: {why}.")
    if (formula := as_formula(tensor)) is not None:
        return formula
    own = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return Stored(relax.const(tvm.runtime.from_dlpack(own)))


def _results(module: fx.GraphModule, arguments: list[Any]) -> list[ir.Expr]:
    """Translates the graph into the current function."""
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr" and isinstance(constant := getattr(module, node.target), torch.Tensor):
            values[node] = _constant(constant)
        elif node.target is torch.ops.higher_order.cond:
            values[node] = _cond(module, node, values)
        elif node.op == "call_function" and node.users and tensors_in(node.meta.get("val")):
            values[node] = _translated(node, values)
    return [_tensor_of(values.get(node)) for node in module.graph.output_node().args[0] if node is not None]


def _translated(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    try:
        for tensor in tensors_in([each.meta.get("val") for each in (node, *node.all_input_nodes)]):
            if why := why_foreign(tensor):
                raise Unsupported(why)
        return translated(node, values.__getitem__)
    except Unsupported as why:
        if is_random(node.target):
            raise MemaccessError(
                f"The model draws random numbers, with {node.target}. Call its eval() first."
            ) from None
        where = f" at {line}" if (line := source_line(node)) else ""
        raise MemaccessError(
            f"Cannot import {node.target}{where}: {why}. "
            'torch.compile(backend="memaccess") would run it in PyTorch.'
        ) from None


def _tensor_of(value: Value | None) -> ir.Expr:
    if value is None:
        raise MemaccessError("The model returns a Python number. Return tensors alone.")
    if value.is_empty:
        return current().emit(relax.op.zeros(extents(value.shape), value.dtype))
    return value.tensor


def _cond(module: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Any]) -> list[Value]:
    """Translates a `torch.cond` into Relax's `if`."""
    test, *branches, operands = node.args
    function = current()
    tensors = [values[x].tensor if values.get(x) is not None else None for x in operands]
    if test in values:
        condition = with_shape(values[test], []).tensor
    else:
        condition = filled([], function.sizes.of(test.meta["val"]), "bool").tensor

    def arm(branch: fx.Node) -> ir.Expr:
        graph = getattr(module, branch.target)
        prepare(graph)
        outer, function.bindings = function.bindings, []
        arguments = [x if x is None else Stored(x) for x in tensors]
        results = function.emit(relax.Tuple(_results(graph, arguments)))
        inner, function.bindings = function.bindings, outer
        return relax.SeqExpr([relax.BindingBlock(inner)], results)

    both = function.emit(relax.If(condition, *map(arm, branches)))
    return [Stored(function.emit(both[i])) for i in range(len(node.meta["val"]))]
