"""mma, and the instructions that move its operands."""

import numpy as np

from ....ir.tvm_ptx import Instruction
from ...compiler import Code, Compiler, Gate
from ...rounding import DIRECTED
from ...threads import Threads
from ...values import Value, computed
from .. import mma
from ..shuffles import FULL_MASK, members
from .registers import ELEMENTS, models, reader, refusal, writer


@models("ldmatrix")
def _load(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    at, site = compiler.source(instruction.operands["p"][0])
    assign, count = writer(compiler, instruction, "r"), len(instruction.operands["r"])
    return lambda t: assign(t, mma.load_matrices(t, at(t), count, instruction.has("trans"), site))


@models("stmatrix")
def _store(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    site = compiler.site
    at, words = (
        compiler.pointer(instruction.operands["p"][0], writes=True),
        reader(compiler, instruction, "r"),
    )
    return lambda t: mma.store_matrices(t, at(t), words(t), instruction.has("trans"), site)


@models("movmatrix")
def _transpose(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    site = compiler.site
    word, assign = reader(compiler, instruction, "a"), writer(compiler, instruction, "d")

    def run(threads: Threads) -> None:
        members(threads, FULL_MASK, site)
        halves = word(threads).spread(threads.count).reinterpreted(ELEMENTS["b16"])
        assign(threads, mma.arranged(halves, (8, 8), (1, 0), 2))

    return run


def elements(registers: Value, kind: str) -> Value:
    """The elements of that PTX type which the registers hold."""
    if kind in ("u4", "s4"):
        both = registers.reinterpreted(ELEMENTS[f"{kind[0]}8"]).map(lambda data: np.repeat(data, 2, 1))
        lifts = np.resize([4, 0], both.data.shape[1]).astype(both.data.dtype)
        return computed(lambda data: data << lifts >> 4, both)
    return registers.reinterpreted(ELEMENTS[kind])


@models("mma", "mma_f16acc", "mma_int", "mma_f64", refusing=["b1", *DIRECTED])
def _multiply(compiler: Compiler, instruction: Instruction) -> Code:
    if instruction.has("m8n8k4") and not instruction.has("f64"):
        raise refusal(instruction, "m8n8k4")
    compiler.needs(Gate.WARP)
    site = compiler.site
    operands = [(reader(compiler, instruction, name), instruction.modifiers[f"{name}type"]) for name in "abc"]
    assign, steps = writer(compiler, instruction, "d"), len(instruction.operands["b"])

    def run(threads: Threads) -> None:
        a, b, c = (elements(read(threads), kind) for read, kind in operands)
        assign(threads, mma.multiply(threads, a, b, c, steps, site, instruction.has("satfinite")))

    return run
