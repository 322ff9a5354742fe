"""Reads the calls that a script makes through TVM's own table of instructions, `T.ptx`."""

from tvm import ir
from tvm.backend.cuda.ptx import table

PREFIX = "tirx.ptx."
CP_ASYNC_FORMS = [f"cp_async_{c}{form}" for c in ("ca", "cg") for form in ("", "_src_size", "_ignore_src")]


class Instruction:
    """A call of `T.ptx`, taken apart.

    Attributes:
        name: The table's entry, such as "cp_async_cg".
        modifiers: Each of the entry's slots, with "" where it is left out.
        operands: The arguments of each operand. Valid only without `has_sinks`.
    """

    def __init__(self, call: ir.Call) -> None:
        self.call, self.name = call, str(call.op.name).removeprefix(PREFIX)
        entry = table.TABLE[self.name]
        *args, marker = call.args
        args, tokens = args[: len(args) - len(entry.slots)], args[len(args) - len(entry.slots) :]
        flags = str(marker.value).split(",")
        self.modifiers: dict[str, str] = table.mods(entry, [str(token.value) for token in tokens])
        self.predicate: ir.Expr | None = args[-1] if "pred" in flags else None
        self.has_sinks = any(flag.startswith("s") for flag in flags)
        self.operands: dict[str, list[ir.Expr]] = {
            slot.name: args[first : first + count]
            for slot, first, count in table.operand_layout(entry, self.modifiers)
        }
