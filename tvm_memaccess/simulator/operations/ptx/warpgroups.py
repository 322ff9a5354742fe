"""wgmma, whose operands in shared memory are given by descriptors."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import ir

from ....ir.tvm_ptx import Instruction
from ... import access
from ...compiler import Code, Compiler, Gate, as_number, as_pointer, operation
from ...faults import unsupported
from ...memory import Pointer
from ...threads import Threads
from ...values import Value, computed, side_by_side
from .. import wgmma
from .matrices import elements
from .registers import ELEMENTS, models, reader

_SPANS = (0, 128, 64, 32)  # by a descriptor's top two bits
_FIELD, _UNIT = 0x3FFF, 16
_WORD = np.dtype(np.uint32)


@operation("tirx.cuda.wgmma_encode_matrix_descriptor")
def _encode(compiler: Compiler, call: ir.Call) -> Code:
    compiler.has_descriptors = True
    to, start = compiler.pointer(call.args[0], writes=True), compiler.pointer(call.args[1], writes=False)
    fields, site = list(map(compiler.value, call.args[2:])), compiler.site

    def pack(address: Any, *rest: Any) -> Any:
        leading, stride, swizzle = (field.astype(np.uint64) for field in rest)
        return address // _UNIT & _FIELD | (leading & _FIELD) << 16 | (stride & _FIELD) << 32 | -swizzle << 62

    def run(threads: Threads) -> None:
        address = as_number(threads, start(threads), np.uint64, is_packed=True)
        access.store(threads, to(threads), computed(pack, address, *(f(threads) for f in fields)), site)

    return run


def _in_shared(compiler: Compiler, instruction: Instruction, name: str, rows: int) -> Code:
    descriptor = reader(compiler, instruction, f"{name}_desc")
    site = compiler.site_of_load(instruction.operands[f"{name}_desc"][0])
    kind = instruction.modifiers[f"{name}type"]
    transposed = any(map(int, instruction.operands.get(f"trans_{name}", ())))

    def run(threads: Threads) -> Value:
        warps = threads.where(threads.lane == 0)
        value = descriptor(warps).spread(warps.count)
        warps.require_defined(value, "an address", site)
        start, leading, stride = ((value.data >> i & _FIELD).astype(np.int64) * _UNIT for i in (0, 16, 32))
        if (value.data >> 49 & 7).any() or len(np.unique(value.data >> 62)) > 1:
            raise unsupported("a wgmma whose descriptor has a base offset, or a swizzle that varies by warp")
        tile = wgmma.Tile(_SPANS[value.data[0, 0] >> 62], leading[:, None], stride[:, None], transposed)
        at = as_pointer(warps, Value(start))
        return wgmma.read_tile(warps, at, tile, rows, name == "a", ELEMENTS[kind], site)

    return run


def _is_register(operand: ir.Expr) -> bool:
    return isinstance(operand, ir.TensorLoad) and operand.source.scope() == "local"


def _registers(compiler: Compiler, registers: list[ir.Expr]) -> Code:
    """Code that gives a pointer for each run of registers in one allocation."""
    for register in registers:
        compiler.wgmma_registers |= compiler.roots_of(register.source)
    places = [compiler.element(register.source, register.indices) for register in registers]

    def run(threads: Threads) -> list[Pointer]:
        pointers = [place(threads) for place in places]
        runs = [list(group) for _, group in itertools.groupby(pointers, lambda at: at.memory)]
        return [replace(each[0], offset=side_by_side([at.offset for at in each])) for each in runs]

    return run


def _in_registers(compiler: Compiler, instruction: Instruction) -> Code:
    registers, kind = instruction.operands["a"], instruction.modifiers["atype"]
    if not all(map(_is_register, registers)):
        words = reader(compiler, instruction, "a")
        return lambda threads: wgmma.as_matrix(elements(words(threads).spread(threads.count), kind))
    pointers, site = _registers(compiler, registers), compiler.site_of_load(registers[0])

    def run(threads: Threads) -> Value:
        held = [wgmma.claim(threads, at, 4, site, writes=False)[1] for at in pointers(threads)]
        return wgmma.as_matrix(elements(side_by_side([part.reinterpreted(_WORD) for part in held]), kind))

    return run


def _signed(instruction: Instruction, name: str, matrix: Code) -> Code:
    if int(instruction.operands.get(f"scale_{name}", [1])[0]) == 1:
        return matrix
    return lambda threads: computed(np.negative, matrix(threads))


@models(
    *(
        f"wgmma_{kind}_{place}"
        for kind in ("f16", "f16_f16acc", "bf16", "tf32", "fp8", "fp8_f16acc", "int")
        for place in ("ss", "rs")
    )
)
def _multiply(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARPGROUP)
    compiler.has_mbarriers = compiler.has_descriptors = True
    registers, dtype = instruction.operands["d"], ELEMENTS[instruction.modifiers["dtype"]]
    if not all(map(_is_register, registers)):
        raise unsupported("a wgmma that accumulates outside local memory")
    pointers, site = _registers(compiler, registers), compiler.site_of_load(registers[0])
    adds = reader(compiler, instruction, "scale_d")
    if "a" in instruction.operands:
        a = _signed(instruction, "a", _in_registers(compiler, instruction))
    else:
        a = _signed(instruction, "a", _in_shared(compiler, instruction, "a", 16))
    b = _signed(
        instruction, "b", _in_shared(compiler, instruction, "b", 8 * len(registers) // dtype.itemsize)
    )

    def run(threads: Threads) -> None:
        wgmma.require_warpgroups(threads, site)
        runs = pointers(threads)
        claims = [wgmma.claim(threads, at, 4, site, writes=True) for at in runs]
        held = side_by_side([cells.reinterpreted(dtype) for _, cells in claims])
        total = wgmma.accumulated(a(threads), b(threads), held, adds(threads), instruction.has("satfinite"))
        words, first = total.reinterpreted(_WORD), 0
        for at, (keys, _) in zip(runs, claims, strict=True):
            own = slice(first, first + at.offset.data.shape[1])
            part = words.map(lambda data, own=own: data[:, own])  # type: ignore[misc]
            access.deposit(at, keys, part.reinterpreted(at.memory.data.dtype))
            first = own.stop

    return run


@models("wgmma_fence", "wgmma_commit_group")
def _step(compiler: Compiler, instruction: Instruction) -> Code:
    return wgmma.step_code(compiler, "fence" if instruction.has("fence") else "commit", 0)


@models("wgmma_wait_group")
def _wait(compiler: Compiler, instruction: Instruction) -> Code:
    """After it, any one lane may say that its warp has read the operands."""
    wait = wgmma.step_code(compiler, "wait", int(instruction.operands["group"][0]))

    def run(threads: Threads) -> None:
        wait(threads)
        threads.launch.order.end_collectives(np.unique(threads.actor >> 6).tolist())

    return run


@models("setmaxnreg")
def _set_registers(compiler: Compiler, instruction: Instruction) -> Code:
    return wgmma.set_registers(compiler, instruction.call)
