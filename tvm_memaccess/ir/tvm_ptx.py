"""Reads the calls that a script makes through TVM's own table of instructions, `T.ptx`."""

from tvm import ir
from tvm.backend.cuda.ptx import table

PREFIX = "tirx.ptx."
CP_ASYNC_FORMS = [f"cp_async_{c}{form}" for c in ("ca", "cg") for form in ("", "_src_size", "_ignore_src")]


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
