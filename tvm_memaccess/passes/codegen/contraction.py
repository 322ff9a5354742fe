"""Fixes which products are fused into sums, so that moving arithmetic cannot change a bit of its result.

NVRTC and ptxas contract `a * b + c` wherever they happen to find both operations in one basic block, so
hoisting, unrolling or merging could change the rounding. Here a product that is written as an operand of a
sum is always fused, the right one if both are, and no other ever is.
"""

from typing import Any

from tvm import ir, tirx

from ...ir.build import mapped
from ...ir.nodes import element_type, is_kernel, loads_in, name_of, nodes_in
from ...ir.ptx import Helper, helper
from ..context import Context

# For each type: its name in CUDA, the fused multiply-add, and the sum that is never fused.
_TYPES = {
    "float32": ("float", "__fmaf_rn", "__fadd_rn"),
    "float64": ("double", "__fma_rn", "__dadd_rn"),
    "float16": ("half", "__hfma", "__hadd_rn"),
    "bfloat16": ("nv_bfloat16", "__hfma", "__hadd_rn"),
}
_FORMS = {
    "fma": "{0}, {1}, {2}",
    "fms": "{0}, {1}, -{2}",
    "fnma": "-{0}, {1}, {2}",
    "add": "{0}, {1}",
    "sub": "{0}, -{1}",
}


def sum_helper(form: str, element: str, lanes: int) -> Helper:
    kind, fused, apart = _TYPES[element]
    names, function = ("abc", fused) if form.startswith("f") else ("ab", apart)
    if lanes == 1:
        parameters = ", ".join(f"{kind} {name}" for name in names)
        return helper(
            form,
            [] if kind == "float" else [kind],
            f"{kind} {{}}({parameters})",
            [f"return {function}({_FORMS[form].format(*names)});"],
        )
    variant = [kind, f"x{lanes}"]
    count = lanes
    if "16" in element and lanes % 2 == 0:  # One instruction takes a pair.
        kind = f"{kind}2"
        function = function.replace("hfma", "hfma2").replace("hadd", "hadd2")
        count = lanes // 2
    operands = _FORMS[form].format(*(f"{name}s[i]" for name in names))
    lines = [
        *(f"{kind} {name}s[{count}]; memcpy({name}s, &{name}, sizeof {name}s);" for name in names),
        f"for (int i = 0; i < {count}; ++i) as[i] = {function}({operands});",
        "memcpy(&a, as, sizeof as);",
        "return a;",
    ]
    return helper(
        form, variant, f"template <class V>\nV {{}}({', '.join(f'V {name}' for name in names)})", lines
    )


def _product_holders(body: tirx.Stmt) -> set[ir.Var]:
    """The variables and buffers from which the compiler might trace a value back to a product."""
    definitions = [
        (d.buffer if isinstance(d, tirx.BufferStore) else d.var, d.value)
        for d in nodes_in(body, tirx.BufferStore, tirx.Bind, tirx.Let)
    ]
    holders: set[ir.Var] = set()
    while more := {
        var for var, value in definitions if var not in holders and _may_be_product(value, holders)
    }:
        holders |= more
    return holders


def _may_be_product(value: Any, holders: set[ir.Var]) -> bool:
    if not ir.is_prim_expr(value) or element_type(value) not in _TYPES:
        return False
    match value:
        case ir.TensorLoad():
            return value.source in holders
        case ir.Var():
            return value in holders
        case tirx.Broadcast():
            return _may_be_product(value.value, holders)
        case tirx.Select():
            return any(_may_be_product(arm, holders) for arm in (value.true_value, value.false_value))
        case ir.Call() if name_of(value) == "prim.if_then_else":
            return any(_may_be_product(arm, holders) for arm in value.args[1:])
        case ir.Call() if "shuffle" in (name_of(value) or ""):
            return False
    return not isinstance(value, tirx.FloatImm | tirx.Add | tirx.Sub | tirx.Cast | tirx.Min | tirx.Max)


def pin_contraction(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Applies whether or not anything was remapped. A rule's kernels never are, so they stay as they are."""
    if not is_kernel(func) or context.by_a_rule or context.untouched:
        return func
    holders = _product_holders(func.body)
    pinned: set[ir.Expr] = set()

    def is_fused(operand: ir.Expr) -> bool:
        """TVM may give a product without a load a variable of its own, depending on how often it occurs."""
        return isinstance(operand, tirx.Mul) and bool(loads_in(operand))

    def pin(node: tirx.Add | tirx.Sub) -> ir.Expr:
        dtype = node.ty.dtype
        adds = isinstance(node, tirx.Add)
        if element_type(node) not in _TYPES or context.arch.emulates(dtype):
            return node
        args: tuple[ir.Expr, ...]
        if is_fused(node.b):
            form, args = "fma" if adds else "fnma", (node.b.a, node.b.b, node.a)
        elif is_fused(node.a):
            form, args = "fma" if adds else "fms", (node.a.a, node.a.b, node.b)
        elif any(x not in pinned and _may_be_product(x, holders) for x in (node.a, node.b)):
            form, args = "add" if adds else "sub", (node.a, node.b)
        else:
            return node
        pinned.add(call := sum_helper(form, element_type(node), dtype.lanes)(*args, dtype=dtype))
        return call

    return mapped(func, ((tirx.Add, tirx.Sub), pin))
