"""What a warpgroup of four warps does together on sm_90a: wgmma, and changing its share of the registers."""

import tvm
from tvm import ir

from ...core.arch import Feature
from ..ptx import bare, helper
from .definition import Operands, Touch, count, define, expression, flag, nothing, one_of

PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float32": "tf32",
}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # a descriptor's code for each span


def _descriptor(name: str, span: int, panel: int) -> str:
    """C for a matrix descriptor. Its address and strides count 16 bytes, and 8 lines are 8 spans apart."""
    start = f"((unsigned)__cvta_generic_to_shared((const void*){name}) & 0x3FFFF) / 16 + {name}_offset / 16"
    high = _SWIZZLE_MODES[span] << 30 | span // 2
    return f"unsigned long long {name}_at = {high:#x}ull << 32 | ({start} + {max(panel // 16, 1) << 16:#x});"


def _wgmma(o: Operands) -> ir.Expr:
    depth = 32 // tvm.DataType(o.b_type).itemsize
    results = o.n // 2
    shape, types = f"m64n{o.n}k{depth}", f"f32.{PTX_TYPES[o.a_type]}.{PTX_TYPES[o.b_type]}"
    lines = [_descriptor("b", o.b_span, o.b_panel)]
    inputs = ['"r"(accumulate)', '"l"(b_at)']
    if o.a_span:
        lines.append(_descriptor("a", o.a_span, o.a_panel))
        a = f"%{results + 2}"
        inputs.append('"l"(a_at)')
    else:
        a = "{" + ", ".join(f"%{results + 2 + i}" for i in range(4)) + "}"
        inputs += [f'"r"(((const unsigned*)a)[{i}])' for i in range(4)]
    d = ", ".join(f"%{i}" for i in range(results))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(results))
    operands = f"{{{d}}}, {a}, %{results + 1}, p, 1, 1"
    if depth == 16:  # Each 16-bit operand in shared memory has a flag for whether it is transposed.
        panels = [o.a_panel, o.b_panel] if o.a_span else [o.b_panel]
        operands += "".join(", 1" if panel else ", 0" for panel in panels)
    text = f".reg .pred p; setp.ne.b32 p, %{results}, 0; wgmma.mma_async.sync.aligned.{shape}.{types}"
    lines.append(f'asm volatile("{{ {text} {operands}; }}" : {outputs} : {", ".join(inputs)} : "memory");')
    signature = (
        "void {}(float* d, const volatile void* a, unsigned a_offset, "
        "const volatile void* b, unsigned b_offset, int accumulate)"
    )
    variant = [shape, types, *map(str, (o.a_span, o.a_panel, o.b_span, o.b_panel))]
    return helper("wgmma", variant, signature, lines)(o.d, o.a, o.a_offset, o.b, o.b_offset, o.accumulate)


def _wgmma_step(o: Operands) -> ir.Expr:
    if o.step == "wait":
        return bare(f"wgmma.wait_group.sync.aligned {o.pending}")
    return bare("wgmma.fence.sync.aligned" if o.step == "fence" else "wgmma.commit_group.sync.aligned")


def _hold(o: Operands) -> ir.Expr:
    kind, letter = ("float", "f") if o.is_float else ("unsigned", "r")
    line = f'for (int i = 0; i < {o.count}; ++i) asm volatile("" : "+{letter}"(r[i]) :: "memory");'
    function = helper("hold", [kind, str(o.count)], f"void {{}}({kind}* r)", ["#pragma unroll", line])
    return function(o.registers)


def _matrix(name: str) -> dict[str, object]:
    readers = {"": expression, "_offset": expression, "_type": one_of(*PTX_TYPES)}
    readers |= {"_span": one_of(0, 32, 64, 128), "_panel": count}
    return {name + suffix: read for suffix, read in readers.items()}


# Starts `d = a @ b.T`, plus `d` if `accumulate`, for 64 rows, `n` columns and 32 bytes along K. A matrix lies
# `offset` bytes into a tile whose lines have `span` bytes and are swizzled. They run along K, unless `panel`
# gives the bytes from one panel of lines to the next. With a span of 0, `a` points at four registers.
# It truncates float32 to TF32, so a tensor copy into a tile that it reads rounds.
WGMMA = define(
    "wgmma",
    operands={"d": expression, "n": count, "accumulate": expression, **_matrix("a"), **_matrix("b")},
    touches=lambda o: [Touch("write", o.d, 2 * o.n), *(Touch("read", at, 16, True) for at in (o.a, o.b))],
    ptx=_wgmma,
    sass={"wgmma": r"[HQ]GMMA\S*"},
    needs=Feature.WGMMA,
)
# "wait" returns once at most `pending` of the latest committed groups are in flight.
WGMMA_STEP = define(
    "wgmma_step",
    operands={"step": one_of("fence", "commit", "wait"), "pending": count},
    touches=nothing,
    ptx=_wgmma_step,
    needs=Feature.WGMMA,
)
# No instruction. It keeps the compiler from moving accesses to the registers across a fence or a wait.
HOLD = define(
    "hold",
    operands={"registers": expression, "count": count, "is_float": flag},
    touches=lambda o: [Touch("write", o.registers, 4 * o.count)],
    ptx=_hold,
)
SET_REGISTERS = define(
    "set_registers",
    operands={"change": one_of("inc", "dec"), "count": count},
    touches=nothing,
    ptx=lambda o: bare(f"setmaxnreg.{o.change}.sync.aligned.u32 {o.count}"),
    needs=Feature.WGMMA,
)
