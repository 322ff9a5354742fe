"""Reads the calls that a script makes through TVM's own table of instructions, `T.ptx`."""

import re

from tvm import ir
from tvm.backend.cuda.ptx import table

PREFIX = "tirx.ptx."
CP_ASYNC_FORMS = [f"cp_async_{c}{form}" for c in ("ca", "cg") for form in ("", "_src_size", "_ignore_src")]
# The instructions that use nothing but registers, and are complete when they return.
IN_REGISTERS = re.compile(
    "abs|add|and|bfe|bfi|bfind|bmsk|brev|clz|cnot|copysign|cos|cvt|div|dp2a|dp4a|ex2|fma|fns|lg2|lop3|mad|"
    "mad24|max|min|mma|movmatrix|mul|mul24|neg|not|or|popc|prmt|rcp|rem|rsqrt|sad|selp|set|setp|shf|shl|shr|"
    "sin|slct|sqrt|sub|szext|tanh|testp|xor"
)


def mnemonic_of(name: str) -> str:
    """For the name of an operation of `T.ptx`, its instruction without modifiers. Empty for any other."""
    entry = table.TABLE.get(name.removeprefix(PREFIX)) if name.startswith(PREFIX) else None
    return entry.ptx_name.partition(".")[0] if entry else ""


def written_by(call: ir.Call) -> list[ir.TensorLoad]:
    """The elements that a call of `T.ptx` takes by reference and writes."""
    if not mnemonic_of(getattr(call.op, "name", "")):
        return []
    instruction = Instruction(call)
    slots = (slot.name for slot in table.TABLE[instruction.name].typed_operands if "w" in slot.rw)
    return [arg for name in slots for arg in instruction.operands[name] if isinstance(arg, ir.TensorLoad)]


class Instruction:
    """A call of `T.ptx`, taken apart.

    Attributes:
        name: The table's entry, such as "cp_async_cg".
        mnemonic: Its name in PTX, without modifiers.
        modifiers: Each of the entry's slots, with "" where it is left out.
        operands: The arguments of each operand, with None for `T.ptx.SINK`.
        types: The PTX type of each operand that is a register.
        results: The operands that it writes without reading them.
        keeps_results: Those keep their values where the predicate is false. Otherwise they become undefined.
    """

    def __init__(self, call: ir.Call) -> None:
        self.call, self.name = call, str(call.op.name).removeprefix(PREFIX)
        entry = table.TABLE[self.name]
        *args, marker = call.args
        args, tokens = args[: len(args) - len(entry.slots)], args[len(args) - len(entry.slots) :]
        flags = str(marker.value).split(",")
        self.mnemonic: str = entry.ptx_name
        self.modifiers: dict[str, str] = table.mods(entry, [str(token.value) for token in tokens])
        self.predicate: ir.Expr | None = args[-1] if "pred" in flags else None
        self.keeps_results = "keep" in flags
        for position in sorted(int(flag[1:]) for flag in flags if flag.startswith("s")):
            args.insert(position, None)
        self.operands: dict[str, list[ir.Expr]] = {
            slot.name: args[first : first + count]
            for slot, first, count in table.operand_layout(entry, self.modifiers)
        }
        self.types: dict[str, str] = {
            slot.name: table.operand_type(slot, self.modifiers) for slot in entry.typed_operands
        }
        self.results: list[str] = [slot.name for slot in entry.typed_operands if slot.rw == "w"]

    def __str__(self) -> str:
        return ".".join([self.mnemonic, *filter(None, self.modifiers.values())])

    def has(self, modifier: str) -> bool:
        return modifier in self.modifiers.values()
