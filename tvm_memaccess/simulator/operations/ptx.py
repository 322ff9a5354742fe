"""The memory, barrier and shuffle instructions of TVM's own table, `T.ptx`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir

from ...ir.tvm_ptx import CP_ASYNC_FORMS, Instruction
from .. import access
from ..access import Mode
from ..compiler import Code, Compiler, Gate, operation
from ..faults import unsupported
from ..happens_before import Reach
from ..threads import Threads
from ..values import Value, cast, computed, constant, numpy_type, side_by_side
from . import barriers, copies, shuffles
from .atomics import UPDATES

_KINDS = {"b": "uint", "u": "uint", "s": "int", "f": "float"}


def _instruction(*names: str) -> Callable[[Callable[[Compiler, Instruction], Code]], None]:
    """Registers the model of these entries of the table, and applies their predicates for it."""

    def register(compile_: Callable[[Compiler, Instruction], Code]) -> None:
        @operation(*(f"tirx.ptx.{name}" for name in names))
        def predicated(compiler: Compiler, call: ir.Call) -> Code:
            instruction = Instruction(call)
            if instruction.has_sinks:
                raise unsupported(f"T.ptx.SINK, which {compiler.name} uses")
            code = compile_(compiler, instruction)
            site = compiler.site
            if instruction.predicate is None:
                return code
            test = compiler.value(instruction.predicate)

            def run(threads: Threads) -> None:
                holds = test(threads).spread(threads.count)
                threads.require_defined(holds, "a branch", site)
                if holds.data.any():
                    code(threads.where(holds.data[:, 0] != 0))

            return run

    return register


def _type(instruction: Instruction) -> Any:
    name = instruction.modifiers["type"]
    if name[1:] not in ("8", "16", "32", "64"):
        raise unsupported(f"{instruction.name} of .{name}")
    return np.dtype(_KINDS[name[0]] + name[1:])


def _mode(instruction: Instruction, lanes: int = 1, default: str = "weak") -> Mode:
    modifiers = instruction.modifiers
    semantics = modifiers["sem"] or default
    return Mode(
        _type(instruction).itemsize * lanes,
        Reach.WEAK if semantics == "weak" else Reach.of(modifiers["scope"]),
        acquire=semantics in ("acquire", "acq_rel"),
        release=semantics in ("release", "acq_rel"),
        cached=bool(modifiers.get("nc")),
    )


def _converted(value: Value, dtype: Any) -> Value:
    """The value in another type, since a register may be wider than the instruction's type."""
    if value.data.itemsize == dtype.itemsize:
        return value.reinterpreted(dtype)
    return computed(lambda data: cast(data, dtype), value)


def _reader(compiler: Compiler, registers: list[ir.Expr], dtype: Any) -> Code:
    parts = [compiler.value(register) for register in registers]
    return lambda threads: side_by_side([_converted(part(threads), dtype) for part in parts])


def _writer(compiler: Compiler, registers: list[ir.Expr]) -> Callable[[Threads, Value], None]:
    targets = [(compiler.assignment(r.source, r.indices), numpy_type(r.ty.dtype)) for r in registers]

    def assign(threads: Threads, value: Value) -> None:
        for i, (store, dtype) in enumerate(targets):
            store(threads, _converted(value.map(lambda data, i=i: data[:, i : i + 1]), dtype))  # type: ignore[misc]

    return assign


@_instruction("ld", "ld_vec")
def _load(compiler: Compiler, instruction: Instruction) -> Code:
    (address,), registers = instruction.operands["addr"], instruction.operands["d"]
    at, site = compiler.source(address)
    assign, count = _writer(compiler, registers), len(registers)
    dtype, mode = _type(instruction), _mode(instruction, count)
    return lambda threads: assign(threads, access.load(threads, at(threads), dtype, site, mode, count))


@_instruction("st", "st_vec")
def _store(compiler: Compiler, instruction: Instruction) -> Code:
    (address,), registers = instruction.operands["addr"], instruction.operands["value"]
    site = compiler.site
    at, value = compiler.pointer(address, writes=True), _reader(compiler, registers, _type(instruction))
    mode = _mode(instruction, len(registers))
    return lambda threads: access.store(threads, at(threads), value(threads), site, mode)


@_instruction("atom", "atom_cas", "atom_exch", "red")
def _atomic(compiler: Compiler, instruction: Instruction) -> Code:
    operands = instruction.operands
    mode = _mode(instruction, default="relaxed")
    at, site = compiler.source(operands["addr"][0], writes=True)
    args = [_reader(compiler, operands[k], _type(instruction)) for k in ("compare", "value") if k in operands]
    assign = _writer(compiler, operands.get("d", []))
    change = UPDATES[instruction.modifiers["op"]]
    return lambda t: assign(t, access.update(t, at(t), change, [arg(t) for arg in args], site, mode))


@_instruction("fence")
def _fence(compiler: Compiler, instruction: Instruction) -> Code:
    reach, semantics = Reach.of(instruction.modifiers["scope"]), instruction.modifiers["sem"]
    acquire, release = semantics != "release", semantics != "acquire"
    return lambda threads: threads.launch.order.fence(threads.actor.tolist(), reach, acquire, release)


@_instruction("prefetch", "prefetchu", "applypriority")
def _hint(compiler: Compiler, instruction: Instruction) -> Code:
    return lambda _: None


@_instruction("createpolicy_fractional", "createpolicy_fraction", "createpolicy_range")
def _policy(compiler: Compiler, instruction: Instruction) -> Code:
    assign = _writer(compiler, instruction.operands["cache_policy"])
    return lambda threads: assign(threads, constant(0, np.uint64))


@_instruction(*CP_ASYNC_FORMS)
def _copy(compiler: Compiler, instruction: Instruction) -> Code:
    operands = {name: args[0] for name, args in instruction.operands.items() if args}
    to, source = compiler.pointer(operands["dst_mem"], True), compiler.pointer(operands["src_mem"], False)
    size = int(operands["cp_size"])
    site = compiler.site_of_load(operands["src_mem"])
    if "ignore_src" in operands:
        read = compiler.apply(lambda ignored: (ignored == 0) * size, operands["ignore_src"])
    else:
        read = compiler.value(operands.get("src_size", operands["cp_size"]))

    def run(threads: Threads) -> None:
        count = read(threads)
        threads.require_defined(count, "a branch", site)
        copies.start_copy(threads, to(threads), source(threads), size, count.data[:, 0], site)

    return run


@_instruction("cp_async_commit_group", "cp_async_wait_group", "cp_async_wait_all")
def _groups(compiler: Compiler, instruction: Instruction) -> Code:
    if instruction.name.endswith("commit_group"):
        return copies.commit_copies
    if instruction.name.endswith("wait_group"):
        return copies.wait_code(int(instruction.call.args[0]))
    wait = copies.wait_code(0)
    return lambda threads: (copies.commit_copies(threads), wait(threads))  # type: ignore[func-returns-value]


@_instruction(*(f"{word}_{form}" for word in ("bar", "barrier") for form in ("sync", "sync_count", "arrive")))
def _barrier(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    number, *count = (compiler.value(args[0]) for args in instruction.operands.values())
    waits = "sync" in instruction.name
    site = compiler.site
    return lambda t: barriers.arrive_at(t, number(t), count[0](t) if count else None, waits, site)


@_instruction("bar_warp_sync")
def _warp_barrier(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    mask = compiler.value(instruction.operands["membermask"][0])
    site = compiler.site
    return lambda threads: barriers.sync_lanes(threads, mask(threads), site)


@_instruction("shfl_sync")
def _shuffle(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    names = ("a", "b", "c", "membermask")
    site = compiler.site
    mode = instruction.modifiers["mode"]
    value, operand, packed, mask = (_reader(compiler, instruction.operands[k], np.dtype("u4")) for k in names)
    assign = _writer(compiler, instruction.operands["d"])

    def run(threads: Threads) -> None:
        lane = threads.lane
        b, c = (code(threads).data[:, 0].astype(np.int64) for code in (operand, packed))
        b, segment = b & 31, c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b}.get(mode, lane & segment | b & ~segment)
        source = np.where(source >= limit if mode == "up" else source <= limit, source, lane)
        masks = shuffles.members(threads, mask(threads), site)
        assign(threads, shuffles.exchange(threads, masks, value(threads), source, site))

    return run
