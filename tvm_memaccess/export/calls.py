"""Brings a finished kernel's calls into few forms, which mean the same without `--use_fast_math`."""

from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.backend.cuda.codegen.registry import get_codegen

from ..ir import functions
from ..ir.build import mapped, mutated
from ..ir.nodes import element_type, name_of
from ..passes.workarounds.literals import DOUBLE_OF_BITS

HELPER = "tirx.cuda.func_call"
EXTERNAL = ("tirx.call_extern", "tirx.call_pure_extern")
_APPROXIMATED = {"expf", "exp10f", "logf", "log2f", "log10f", "sinf", "cosf", "tanf", "tanhf", "powf"}


def callee(node: ir.Expr) -> str:
    """The C function that the node calls, if it calls one by name."""
    return str(node.args[0].value) if name_of(node) in (HELPER, *EXTERNAL) else ""


def arguments(call: ir.Call) -> list[ir.Expr]:
    return list(call.args)[1 : -1 if name_of(call) == HELPER else None]


def with_arguments(call: ir.Call, args: list[ir.Expr], dtype: object = None) -> ir.Call:
    name = [call.args[0]] if callee(call) else []
    source = [call.args[-1]] if name_of(call) == HELPER else []
    return ir.Call(call.op, [*name, *args, *source], call.attrs, ret_ty=dtype or call.ty)


def without_fast_maths(body: tirx.Stmt) -> tirx.Stmt:
    """Names each approximation that `ma.compile` gets from that flag."""

    def helper(name: str, operand: ir.Expr) -> ir.Expr:
        return functions.function(name, operand.ty.dtype.lanes)(operand, dtype=operand.ty.dtype)

    def quotient(node: tirx.Div) -> ir.Expr:
        if element_type(node) != "float32":
            return node
        dividend = node.a.value if isinstance(node.a, tirx.Broadcast) else node.a
        if not isinstance(dividend, tirx.FloatImm) or dividend.value != 1:
            return tirx.call_pure_extern(node.ty.dtype, "__fdividef", node.a, node.b)
        is_root = name_of(node.b) in EXTERNAL and callee(node.b) == "sqrtf"
        return helper("rsqrt", *arguments(node.b)) if is_root else helper("reciprocal", node.b)

    def call(node: ir.Call) -> ir.Expr:
        name = callee(node) if name_of(node) in EXTERNAL else ""
        if name in _APPROXIMATED:
            return tirx.call_pure_extern(node.ty.dtype, f"__{name}", *arguments(node))
        return helper("sqrt", *arguments(node)) if name == "sqrtf" else node

    return mapped(mapped(body, (tirx.Div, quotient)), (ir.Call, call))


def with_plain_calls(body: tirx.Stmt, tags: set[str]) -> tirx.Stmt:
    """Makes TVM's instructions calls of their helpers, and adds to `tags` the headers that those need.

    It also undoes what only TVM's code generator needs.
    """

    def plain(call: ir.Call, mutator: Any) -> ir.Expr:
        if generate := get_codegen(name_of(call) or ""):
            generated, needed = generate(call.args)
            tags.update(map(str, needed))
            call = ir.Call(generated.op, generated.args, generated.attrs, ret_ty=call.ty)
        call = mutator.default_mutate(call)
        if callee(call) == DOUBLE_OF_BITS and isinstance(call.args[1], tirx.IntImm):
            return tirx.FloatImm("float64", np.int64(call.args[1].value).view("float64").item())
        return call.args[1] if callee(call) == "ma_fresh" else call

    return mutated(body, (ir.Call, plain))
