"""What all models of `T.ptx` share: their registration, predicates, and operands in registers."""

from collections.abc import Callable, Collection
from typing import Any

import ml_dtypes
import numpy as np
from tvm import ir

from ....ir.tvm_ptx import PREFIX, Instruction
from ...compiler import Code, Compiler, operation
from ...faults import unsupported
from ...threads import Threads
from ...values import Value, computed, numpy_type, side_by_side

Model = Callable[[Compiler, Instruction], Code]
Writer = Callable[[Threads, Value], None]
Function = Callable[..., Any]

ELEMENTS: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "b32i": np.dtype(np.uint32),
    "b64i": np.dtype(np.uint64),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "tf32": np.dtype(np.float32),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "pred": np.dtype(bool),
}


def refusal(instruction: Instruction, modifier: str) -> Exception:
    return unsupported(f"the .{modifier} of {instruction}")


def models(*names: str, refusing: Collection[str] = ()) -> Callable[[Model], None]:
    """Registers the model of these entries of the table, except with the modifiers in `refusing`."""

    def register(model: Model) -> None:
        @operation(*(PREFIX + name for name in names))
        def compile_call(compiler: Compiler, call: ir.Call) -> Code:
            instruction = Instruction(call)
            for modifier in filter(instruction.has, refusing):
                raise refusal(instruction, modifier)
            code = model(compiler, instruction)
            return code if instruction.predicate is None else _predicated(compiler, instruction, code)

    return register


def _predicated(compiler: Compiler, instruction: Instruction, code: Code) -> Code:
    site = compiler.site
    test = compiler.value(instruction.predicate)
    lost = [] if instruction.keeps_results else instruction.results
    spoilers = [_spoiler(compiler, r) for name in lost for r in instruction.operands[name] if r is not None]

    def run(threads: Threads) -> None:
        value = test(threads).spread(threads.count)
        threads.require_defined(value, "a branch", site)
        holds = value.data[:, 0] != 0
        if holds.any():
            code(threads.where(holds))
        if not holds.all():
            for spoil in spoilers:
                spoil(threads.where(~holds))

    return run


def _spoiler(compiler: Compiler, register: ir.Expr) -> Code:
    """Code that makes the register undefined."""
    store, site = compiler.assignment(register.source, register.indices), compiler.site_of_load(register)
    dtype = numpy_type(register.ty.dtype)
    return lambda threads: store(threads, Value(np.zeros((threads.count, 1), dtype), threads.taint(site)))


def element_type(instruction: Instruction, operand: str) -> np.dtype[Any]:
    """The type of an operand, or of each half if it is a pair."""
    name = instruction.types[operand]
    if name.removesuffix("x2") not in ELEMENTS:
        raise refusal(instruction, name)
    return ELEMENTS[name.removesuffix("x2")]


def _whole_type(instruction: Instruction, operand: str) -> np.dtype[Any]:
    element = element_type(instruction, operand)
    return np.dtype(f"u{2 * element.itemsize}") if instruction.types[operand].endswith("x2") else element


def _resized(value: Value, dtype: np.dtype[Any]) -> Value:
    """The bits in another type, since a register may be wider than the instruction's type."""
    if value.data.itemsize != dtype.itemsize:
        own = f"{'i' if value.data.dtype.kind == 'i' else 'u'}{value.data.itemsize}"
        value = computed(lambda data: data.view(own).astype(f"u{dtype.itemsize}"), value)
    return value.reinterpreted(dtype)


def reader(compiler: Compiler, instruction: Instruction, operand: str) -> Code:
    """Code that gives an operand's elements, from all its registers."""
    element, whole = element_type(instruction, operand), _whole_type(instruction, operand)
    if instruction.types[operand] == "pred":
        return compiler.apply(lambda data: data != 0, *instruction.operands[operand])
    parts = [compiler.value(register) for register in instruction.operands[operand]]
    return lambda t: side_by_side([_resized(part(t), whole) for part in parts]).reinterpreted(element)


def writer(compiler: Compiler, instruction: Instruction, operand: str) -> Writer:
    """A function that shares out the bits of a value among an operand's registers."""
    whole = _whole_type(instruction, operand)
    targets = [
        ([i], compiler.assignment(register.source, register.indices), numpy_type(register.ty.dtype))
        for i, register in enumerate(instruction.operands[operand])
        if register is not None
    ]

    def assign(threads: Threads, value: Value) -> None:
        value = value.reinterpreted(whole)
        for column, store, dtype in targets:
            store(threads, _resized(value.map(lambda data, i=column: data[:, i]), dtype))  # type: ignore[misc]

    return assign


def sources(compiler: Compiler, instruction: Instruction) -> list[Code]:
    """Code for each operand that the instruction reads, immediates included."""
    return [
        reader(compiler, instruction, name) if name in instruction.types else compiler.value(args[0])
        for name, args in instruction.operands.items()
        if args and name not in instruction.results
    ]


def computes(
    *names: str, refusing: Collection[str] = ()
) -> Callable[[Callable[[Instruction], Function]], None]:
    """Registers instructions that only compute, by what gives the NumPy function of each of their forms.

    That function takes the sources in their PTX types, and returns the result, or a tuple of several.
    """

    def register(function_of: Callable[[Instruction], Function]) -> None:
        @models(*names, refusing=refusing)
        def model(compiler: Compiler, instruction: Instruction) -> Code:
            readers = sources(compiler, instruction)
            writers = [writer(compiler, instruction, name) for name in instruction.results]
            function = function_of(instruction)

            def run(threads: Threads) -> None:
                args = [read(threads).spread(threads.count) for read in readers]
                taints = [arg.taint.max(1, keepdims=True) for arg in args if arg.taint is not None]
                taint = np.maximum.reduce(np.broadcast_arrays(*taints)) if taints else None
                results = function(*(arg.data for arg in args))
                for assign, data in zip(writers, results if len(writers) > 1 else [results], strict=True):
                    assign(threads, Value(data, taint))

            return run

    return register
