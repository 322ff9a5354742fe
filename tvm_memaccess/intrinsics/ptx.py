"""The CUDA helpers that hold our inline PTX. No text of the user's reaches them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..policy import Policy

MAX_ACCESS_BYTES = 16
ASYNC_BYTES = (16, 8, 4)

# bytes -> (PTX type, C type of one register, its asm constraint, registers)
_SHAPES = {
    1: ("u8", "unsigned short", "h", 1),
    2: ("b16", "unsigned short", "h", 1),
    4: ("b32", "unsigned", "r", 1),
    8: ("v2.b32", "unsigned", "r", 2),
    16: ("v4.b32", "unsigned", "r", 4),
}


@dataclass(frozen=True)
class Helper:
    name: str
    source: str


def _helper(instruction: str, variant: list[str], signature: str, lines: list[str]) -> Helper:
    """`signature` has {} for the name, which is made of the instruction and the variant."""
    name = re.sub(r"\W+", "_", " ".join(["ma", instruction, *filter(None, variant)]))
    template, _, declaration = signature.format(name).rpartition("\n")
    body = "".join(f"  {line}\n" for line in lines)
    return Helper(name, f"\n{template}\n__device__ __forceinline__ {declaration} {{\n{body}}}\n")


def instruction(verb: str, policy: Policy, piece: int, read_only: bool = False) -> str:
    parts = (
        policy.cache,
        read_only and "nc",
        policy.l1 and f"L1::{policy.l1}",
        policy.l2 and "L2::cache_hint",
        policy.prefetch and f"L2::{policy.prefetch}B",
    )
    return ".".join([verb, "global", *(str(part) for part in parts if part), _SHAPES[piece][0]])


class _Access:
    """The text that a load and a store of `size` bytes, in pieces of `piece`, have in common."""

    def __init__(self, policy: Policy, size: int, piece: int) -> None:
        _, self.register, self.constraint, self.count = _SHAPES[piece]
        self.policy, self.size, self.piece = policy, size, piece
        numbers = ", ".join(f"%{i}" for i in range(self.count))
        self.registers = f"{{{numbers}}}" if self.count > 1 else numbers
        self.address = f"[%{self.count}]"
        self.hint = f", %{self.count + 1}" if policy.l2 else ""
        self.variant = [policy.l2 or "", f"x{size // piece}" if size > piece else ""]

    def operands(self, modifier: str) -> str:
        return ", ".join(f'"{modifier}{self.constraint}"(r[{i}])' for i in range(self.count))

    def inputs(self, offset: int) -> str:
        return f'"l"((const char*)p + {offset})' + (', "l"(l2)' if self.policy.l2 else "")

    def opening(self) -> list[str]:
        lines = [f'static_assert(sizeof(V) == {self.size}, "");', f"{self.register} r[{self.count}] = {{}};"]
        if self.policy.l2:
            create = f"createpolicy.fractional.L2::{self.policy.l2}.b64 %0, 1.0;"
            lines += ["unsigned long long l2;", f'asm("{create}" : "=l"(l2));']
        return lines


def load(policy: Policy, size: int, piece: int, read_only: bool, movable: bool) -> Helper:
    """Only a `movable` load, of read-only data that every thread reaches, may be batched and hoisted."""
    spelled, text = instruction("ld", policy, piece, read_only), _Access(policy, size, piece)
    start = f'asm{"" if movable else " volatile"}("{spelled} {text.registers}, {text.address}{text.hint};"'
    clobber = "" if read_only else ' : "memory"'
    lines = [*text.opening(), "V value;"]
    for offset in range(0, size, piece):
        lines.append(f"{start} : {text.operands('=')} : {text.inputs(offset)}{clobber});")
        lines.append(f"memcpy((char*)&value + {offset}, r, {piece});")
    variant = [*text.variant, "" if movable else "in place"]
    return _helper(spelled, variant, "template <class V>\nV {}(const V* p)", [*lines, "return value;"])


def store(policy: Policy, size: int, piece: int) -> Helper:
    spelled, text = instruction("st", policy, piece), _Access(policy, size, piece)
    start = f'asm volatile("{spelled} {text.address}, {text.registers}{text.hint};"'
    lines = [*text.opening(), "V value = given;"]
    for offset in range(0, size, piece):
        lines.append(f"memcpy(r, (char*)&value + {offset}, {piece});")
        lines.append(f'{start} :: {text.operands("")}, {text.inputs(offset)} : "memory");')
    return _helper(spelled, text.variant, "template <class V, class U>\nvoid {}(V* p, U given)", lines)


def pack() -> Helper:
    """Builds a vector of the first argument's type from its lanes."""
    lines = ["T lanes[] = {first, rest...};", "memcpy(&vector, lanes, sizeof(lanes));", "return vector;"]
    return _helper(
        "pack", [], "template <class V, class T, class... R>\nV {}(V vector, T first, R... rest)", lines
    )


def async_copy(size: int, zero_fill: bool) -> Helper:
    """Only 16-byte copies can bypass L1."""
    instruction = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global"
    flag, operands, inputs = "", f"[%0], [%1], {size}", '"r"(address), "l"(from)'
    if zero_fill:
        flag, operands, inputs = (
            ", bool in_bounds",
            f"{operands}, %2",
            f'{inputs}, "r"(in_bounds ? {size} : 0)',
        )
    lines = [
        "unsigned address = __cvta_generic_to_shared((const void*)to);",
        f'asm volatile("{instruction} {operands};" :: {inputs} : "memory");',
    ]
    variant = [str(size), "or zeros" if zero_fill else ""]
    return _helper(instruction, variant, f"void {{}}(volatile void* to, const void* from{flag})", lines)


def _plain(instruction: str) -> Helper:
    return _helper(instruction, [], "void {}()", [f'asm volatile("{instruction};" ::: "memory");'])


def commit() -> Helper:
    return _plain("cp.async.commit_group")


def wait(pending: int) -> Helper:
    return _plain(f"cp.async.wait_group {pending}")


def sync_named() -> Helper:
    line = 'asm volatile("barrier.sync %0, %1;" :: "r"(number), "r"(threads) : "memory");'
    return _helper("barrier.sync", [], "void {}(int number, int threads)", [line])
