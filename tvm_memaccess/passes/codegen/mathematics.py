"""Makes arithmetic mean on the GPU what it means in the simulator.

TVM always compiles with `--use_fast_math`, and spells some operations on narrow floats as CUDA that does
not exist. These passes run last, so that no analysis or simplification meets their helpers.
"""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...ir import functions
from ...ir.build import mapped, mutated, sequence, with_body, without_variables
from ...ir.nodes import COMPARISONS, attributes_in, calls_in, element_type, loads_in, name_of, nodes_in
from ..context import Context

_WIDE = "float32"
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.Min, tirx.Max)
_ROUNDINGS = ("floor", "ceil", "trunc", "round", "nearbyint")
# CUDA's own 16-bit forms of these are right over their whole domain.
_IN_BFLOAT16 = {"exp", "exp2", "exp10", "log", "log2", "log10", "sqrt", "rsqrt", "sigmoid", "fabs", "isnan"}
_IN_BFLOAT16 |= {"floor", "ceil", "trunc", "round"}
_NATIVE = {"bfloat16": _IN_BFLOAT16, "float16": _IN_BFLOAT16 | {"sin", "cos", "tanh", "erf"}}
_FUNCTIONS = _NATIVE["float16"] | {"nearbyint", "tan", "pow", "log1p", "fmod", "hypot", "copysign"}
_FUNCTIONS |= {"sinh", "cosh", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"}
_SMALL_INTEGERS = ("int8", "uint8", "int16", "uint16")
_SEE_HIGH_BITS = (
    tirx.Div,
    tirx.Mod,
    tirx.FloorDiv,
    tirx.FloorMod,
    tirx.Min,
    tirx.Max,
    tirx.RShift,
    *COMPARISONS,
)
_POWERS = {2.0: "square", 3.0: "cube"}


def _is_kernel(func: tirx.PrimFunc, context: Context) -> bool:
    """Whether the function runs on the GPU: a kernel, or a function that kernels call."""
    target = func.attrs.get("target")
    return context.arch.is_cuda and target.kind.name == "cuda" and target.host is None


def _function_of(node: Any) -> str:
    space, _, name = (name_of(node) or "").partition(".")
    return name if space in ("tirx", "prim") and name in _FUNCTIONS else ""


def _as(expr: ir.Expr, element: str) -> ir.Expr:
    if isinstance(expr, tirx.Broadcast):
        return tirx.Broadcast(_as(expr.value, element), expr.lanes)
    return expr.astype(tvm_ffi.dtype(element).with_lanes(expr.ty.dtype.lanes))


def widen_arithmetic(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Computes in float32 what CUDA lacks for fp8, float16 or bfloat16."""

    def binary(node: Any) -> ir.Expr:
        element = element_type(node.a)
        if not (element.startswith("float8") or (isinstance(node, tirx.Mod) and "float16" in element)):
            return node
        return _as(type(node)(_as(node.a, _WIDE), _as(node.b, _WIDE)), element_type(node))

    def cast(node: tirx.Cast) -> ir.Expr:
        """Converts fp8 by way of float32, since CUDA lacks some direct conversions."""
        ends = element_type(node), element_type(node.value)
        is_odd = any(end.startswith("float8") for end in ends) and not {_WIDE, "float16"}.intersection(ends)
        return _as(_as(node.value, _WIDE), ends[0]) if is_odd else node

    def call(node: ir.Call) -> ir.Expr:
        if not (name := _function_of(node)):
            return node
        native = _NATIVE.get(element := element_type(node.args[0]))
        if name in (native or ()) or not (native or element.startswith("float8")):
            return node
        args = [_as(arg, _WIDE) for arg in node.args]
        return _as(
            ir.Call(node.op, args, ret_ty=node.ty if name == "isnan" else args[0].ty), element_type(node)
        )

    callbacks = [((*_ARITHMETIC, *COMPARISONS), binary), (tirx.Cast, cast), (ir.Call, call)]
    return mapped(func, callbacks) if _is_kernel(func, context) else func


def _may_overflow(expr: ir.Expr) -> bool:
    """Whether C's `int` may hold a value for it that its own type cannot."""
    if isinstance(expr, tirx.Select):
        return _may_overflow(expr.true_value) or _may_overflow(expr.false_value)
    if isinstance(expr, tirx.BitwiseAnd | tirx.BitwiseOr | tirx.BitwiseXor):
        return _may_overflow(expr.a) or _may_overflow(expr.b)
    return isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul | tirx.LShift | tirx.BitwiseNot)


def exact_narrow_types(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """TVM's maximum of 16-bit floats keeps a NaN on one side only, and C computes small integers as `int`."""

    def extremum(node: tirx.Min | tirx.Max) -> ir.Expr:
        if element_type(node) not in ("float16", "bfloat16") or context.arch.emulates(node.ty.dtype):
            return node
        word = "max" if isinstance(node, tirx.Max) else "min"
        return functions.narrow_extremum(word, element_type(node), node.ty.dtype.lanes)(
            node.a, node.b, dtype=node.ty.dtype
        )

    def wrapped(operand: ir.Expr) -> ir.Expr:
        if operand.ty.dtype not in _SMALL_INTEGERS or not _may_overflow(operand):
            return operand
        return functions.wrap(str(operand.ty.dtype))(operand, dtype=operand.ty.dtype)

    def binary(node: Any) -> ir.Expr:
        a, b = wrapped(node.a), wrapped(node.b)
        node = node if a.same_as(node.a) and b.same_as(node.b) else type(node)(a, b)
        return extremum(node) if isinstance(node, tirx.Min | tirx.Max) else node

    def cast(node: tirx.Cast) -> ir.Expr:
        value = wrapped(node.value)
        return node if value.same_as(node.value) else tirx.Cast(node.ty.dtype, value)

    callbacks = [(_SEE_HIGH_BITS, binary), (tirx.Cast, cast)]
    return mapped(func, callbacks) if _is_kernel(func, context) else func


def accurate_functions(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not _is_kernel(func, context):
        return func
    func = func.with_body(without_fast_maths(_with_divisors_hoisted(func)))
    return mapped(func, (ir.Call, _quicker_exp)) if context.by_a_rule else func


def _quicker_exp(call: ir.Call) -> ir.Expr:
    """Its last bit may differ from stock TVM's, as a rule's sums do anyway."""
    return _helper("exp", *call.args) if _function_of(call) == "exp" and element_type(call) == _WIDE else call


def _with_divisors_hoisted(func: tirx.PrimFunc) -> tirx.Stmt:
    """Computes once, at the kernel's start, a divisor such as RoPE's `pow(theta, threadIdx.x / d)`.

    NVRTC does not move inline PTX out of a condition, so each iteration would compute it again. The
    quotient's bits do not depend on whether this applies.
    """
    if not calls_in(func.body, "tirx.pow", "prim.pow"):
        return func.body
    launches = attributes_in(func.body, "thread_extent")
    fixed = {*func.params, *(launch.node.var for launch in launches)}
    hoisted: list[tuple[ir.Expr, ir.Var]] = []

    def quotient(node: tirx.Div) -> ir.Expr:
        if element_type(node) != _WIDE or _function_of(node.b) != "pow":
            return node
        divisor = without_variables(node.b, func.body)
        is_pure = all(_function_of(x) or name_of(x) == "tirx.reinterpret" for x in nodes_in(divisor, ir.Call))
        if not is_pure or loads_in(divisor) or set(nodes_in(divisor, ir.Var)) - fixed:
            return node
        if not (same := [var for known, var in hoisted if tvm_ffi.structural_equal(known, divisor)]):
            hoisted.append((divisor, ir.Var("divisor", divisor.ty)))
        return tirx.Div(node.a, same[0] if same else hoisted[-1][1])

    def at_start(stmt: tirx.AttrStmt, mutator: Any) -> tirx.Stmt:
        if not launches or not stmt.same_as(launches[0]):  # The innermost comes first.
            return mutator.default_mutate(stmt)
        body = mapped(stmt.body, (tirx.Div, quotient))
        binds = (tirx.Bind(var, divisor) for divisor, var in hoisted)
        return with_body(stmt, sequence([*binds, body]))

    return mutated(func.body, (tirx.AttrStmt, at_start))


def without_fast_maths(stmt: tirx.Stmt) -> tirx.Stmt:
    """Each float32 function whose fast form may be wrong for its operands becomes a helper of ours."""
    values = {bind.var: bind.value for bind in nodes_in(stmt, tirx.Bind)}

    def rounding(node: Any) -> ir.Expr:
        """Computes exactly a quotient or root that is rounded to an integer, where one bit matters."""
        to_integer = (
            isinstance(node, tirx.Cast) and "int" in element_type(node) and element_type(node.value) == _WIDE
        )
        is_rounding = to_integer or _function_of(node) in _ROUNDINGS
        return mapped(node, ((tirx.Div, ir.Call), exactly)) if is_rounding else node

    def exactly(node: Any) -> ir.Expr:
        if isinstance(node, tirx.Div) and element_type(node) == _WIDE:
            return _helper("divide_exactly", node.a, node.b)
        is_root = _function_of(node) == "sqrt" and element_type(node) == _WIDE
        return _helper("sqrt_exactly", *node.args) if is_root else node

    def quotient(node: tirx.Div) -> ir.Expr:
        """Replaces div.approx, which gives 0 for a divisor above 2**126."""
        is_right = element_type(node) != _WIDE or _is_moderate(_scalar(node.b, values))
        return node if is_right else _helper("divide", node.a, node.b)

    def call(node: ir.Call) -> ir.Expr:
        if not (name := _function_of(node)) or element_type(node) != _WIDE:
            return node
        first, last = _scalar(node.args[0], values), _scalar(node.args[-1], values)
        if name == "pow" and isinstance(last, tirx.FloatImm) and last.value in _POWERS:
            return _helper(_POWERS[last.value], node.args[0])
        if name == "pow" and isinstance(first, tirx.FloatImm) and 2 <= first.value < 1e38:
            return node
        if name in ("sqrt", "rsqrt"):  # The fast ones flush a subnormal operand, as arithmetic has already.
            is_right = isinstance(first, tirx.Add | tirx.Sub | tirx.Mul | tirx.Div) or _is_moderate(first)
            return node if is_right else _helper(name, *node.args)
        if name in ("sin", "cos"):
            return _helper(name, functions.angles()(node.args[0], dtype=node.ty.dtype))
        is_replaced = name in ("tan", "tanh", "log", "log2", "log10", "pow", "fmod", "hypot")
        return _helper(name, *node.args) if is_replaced else node

    stmt = mapped(stmt, ((tirx.Cast, ir.Call), rounding))
    return mapped(stmt, [(tirx.Div, quotient), (ir.Call, call)])


def _helper(name: str, *args: ir.Expr) -> ir.Expr:
    dtype = args[0].ty.dtype
    return functions.function(name, dtype.lanes)(*args, dtype=dtype)


def _scalar(expr: ir.Expr, values: dict[ir.Var, ir.Expr]) -> ir.Expr:
    """The value behind a variable or a broadcast."""
    while isinstance(expr, tirx.Broadcast) or (isinstance(expr, ir.Var) and expr in values):
        expr = expr.value if isinstance(expr, tirx.Broadcast) else values[expr]
    return expr


def _is_moderate(expr: ir.Expr) -> bool:
    """Whether the value and its reciprocal are both sure not to be subnormal."""
    if isinstance(expr, tirx.FloatImm):
        return bool(1e-37 < abs(expr.value) < 1e37)
    if isinstance(expr, tirx.Cast):
        return element_type(expr.value) not in ("float64", "bfloat16")
    return _function_of(expr) in ("sqrt", "rsqrt")
