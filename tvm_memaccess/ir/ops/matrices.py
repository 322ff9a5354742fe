"""The tensor-core instructions for a warp's matrices. `ir/layout.py` has their layouts."""

from tvm import ir, tirx

from ...core.arch import Feature
from ..build import element_of
from ..nodes import element_type
from ..ptx import SHARED, dotted, helper
from .definition import Operands, Touch, define, expression, flag, nothing

_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "int8": "s8", "uint8": "u8", "int32": "s32"}


def _ldmatrix(o: Operands) -> ir.Expr:
    spelled = dotted("ldmatrix.sync.aligned.m8n8.x4", o.transposed and "trans", "shared.b16")
    kind = {"int8x16": "int4", "float32x4": "float4"}.get(str(o.dtype), "uint4")  # as TVM spells the vector
    outputs = ", ".join(f'"={"f" if kind == "float4" else "r"}"(r.{x})' for x in "xyzw")
    row = SHARED.format("row")
    line = f'asm volatile("{spelled} {{%0, %1, %2, %3}}, [%4];" : {outputs} : {row} : "memory");'
    variant = [] if kind == "uint4" else [kind]
    lines = [f"{kind} r;", line, "return r;"]
    function = helper(spelled, variant, f"{kind} {{}}(const volatile void* row)", lines)
    return function(tirx.address_of(o.row.source[element_of(o.row.indices[0], 0)]), dtype=o.dtype)


def _stmatrix(o: Operands) -> ir.Expr:
    spelled = dotted("stmatrix.sync.aligned.m8n8.x4", o.transposed and "trans", "shared.b16")
    inputs = ", ".join([SHARED.format("row"), *(f'"r"({x})' for x in "abcd")])
    line = f'asm volatile("{spelled} [%0], {{%1, %2, %3, %4}};" :: {inputs} : "memory");'
    signature = "void {}(volatile void* row, unsigned a, unsigned b, unsigned c, unsigned d)"
    return helper(spelled, [], signature, [line])(o.row, *o.rest)


def _mma(o: Operands) -> ir.Expr:
    a, b, c = (_TYPES[element_type(x)] for x in (o.a, o.b, o.c))
    if a == "f32":
        a = b = "tf32"
    spelled = f"mma.sync.aligned.m16n8k{o.a.ty.dtype.lanes * 2}.row.col.{c}.{a}.{b}.{c}"
    letter, vector = ("f", "float4") if c == "f32" else ("r", "int4")
    operands = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
    outputs = ", ".join(f'"+{letter}"(c.{x})' for x in "xyzw")
    inputs = ", ".join(f'"r"(r[{i}])' for i in range(6))
    lines = ["unsigned r[6];", "memcpy(r, &a, 16);", "memcpy(r + 4, &b, 8);"]
    lines += [f'asm volatile("{spelled} {operands};" : {outputs} : {inputs});', "return c;"]
    function = helper(spelled, [], f"template <class A, class B>\n{vector} {{}}(A a, B b, {vector} c)", lines)
    return function(o.a, o.b, o.c, dtype=o.dtype)


# ldmatrix.x4. Each lane's `row` is a load of the 8 elements in shared memory whose address it supplies.
LOAD_MATRICES = define(
    "load_matrices",
    operands={"row": expression, "transposed": flag},
    touches=lambda o: [Touch("read", o.row, collective=True)],
    result=lambda o: o.row.ty,
    ptx=_ldmatrix,
    needs=Feature.LDMATRIX,
    in_scripts=True,
    in_stock_tvm=True,
)
# stmatrix.x4, its inverse. `row` is a pointer, and a pair of 16-bit numbers follows for each matrix.
STORE_MATRICES = define(
    "store_matrices",
    operands={"row": expression, "transposed": flag},
    is_variadic=True,
    touches=lambda o: [Touch("write", o.row, 16, collective=True)],
    ptx=_stmatrix,
    needs=Feature.BULK_COPY,
)
# mma.m16n8k16. A lane has 8 elements of `a`, 4 of `b`, and 4 float32 of `c`. With 8-bit integers
# it is m16n8k32, with twice as many of `a` and `b`, and int32 in `c`. With float32 it is m16n8k8, with
# half as many, which it truncates to TF32.
MULTIPLY = define(
    "multiply",
    operands={"a": expression, "b": expression, "c": expression},
    touches=nothing,
    result=lambda o: o.c.ty,
    ptx=_mma,
    needs=Feature.MMA,
    in_scripts=True,
    in_stock_tvm=True,
)
