"""Loads, stores, atomics, fences and cp.async."""

import numpy as np

from ....ir.tvm_ptx import CP_ASYNC_FORMS, Instruction
from ... import access
from ...access import Mode
from ...compiler import Code, Compiler, as_number
from ...happens_before import Reach
from ...threads import Threads
from ...values import constant
from .. import copies
from ..atomics import UPDATES
from .registers import element_type, models, reader, writer


def _mode(instruction: Instruction, size: int, default: str = "weak") -> Mode:
    modifiers = instruction.modifiers
    semantics = modifiers["sem"] or default
    return Mode(
        size,
        Reach.WEAK if semantics == "weak" else Reach.of(modifiers["scope"]),
        acquire=semantics in ("acquire", "acq_rel"),
        release=semantics in ("release", "acq_rel"),
        cached=bool(modifiers.get("nc")),
    )


@models("ld", "ld_vec")
def _load(compiler: Compiler, instruction: Instruction) -> Code:
    at, site = compiler.source(instruction.operands["addr"][0])
    assign, count = writer(compiler, instruction, "d"), len(instruction.operands["d"])
    dtype = element_type(instruction, "d")
    mode = _mode(instruction, dtype.itemsize * count)
    return lambda threads: assign(threads, access.load(threads, at(threads), dtype, site, mode, count))


@models("st", "st_vec")
def _store(compiler: Compiler, instruction: Instruction) -> Code:
    (address,), registers = instruction.operands["addr"], instruction.operands["value"]
    site = compiler.site
    at, value = compiler.pointer(address, writes=True), reader(compiler, instruction, "value")
    mode = _mode(instruction, element_type(instruction, "value").itemsize * len(registers))
    return lambda threads: access.store(threads, at(threads), value(threads), site, mode)


@models("atom", "atom_cas", "atom_exch", "red")
def _atomic(compiler: Compiler, instruction: Instruction) -> Code:
    operands = instruction.operands
    mode = _mode(instruction, element_type(instruction, "value").itemsize, default="relaxed")
    at, site = compiler.source(operands["addr"][0], writes=True)
    args = [reader(compiler, instruction, name) for name in ("compare", "value") if name in operands]
    writers = [writer(compiler, instruction, name) for name in instruction.results]
    change = UPDATES[instruction.modifiers["op"]]

    def run(threads: Threads) -> None:
        old = access.update(threads, at(threads), change, [arg(threads) for arg in args], site, mode)
        for assign in writers:
            assign(threads, old)

    return run


@models("cvta", refusing=["const", "local", "param", "param::entry", "shared::cluster"])
def _address(compiler: Compiler, instruction: Instruction) -> Code:
    at, assign = (
        compiler.pointer(instruction.operands["ptr"][0], writes=True),
        writer(compiler, instruction, "d"),
    )
    return lambda threads: assign(
        threads, as_number(threads, at(threads), np.uint64, compiler.has_descriptors)
    )


@models("fence")
def _fence(compiler: Compiler, instruction: Instruction) -> Code:
    reach, semantics = Reach.of(instruction.modifiers["scope"]), instruction.modifiers["sem"]
    acquire, release = semantics != "release", semantics != "acquire"
    return lambda threads: threads.launch.order.fence(threads.actor.tolist(), reach, acquire, release)


@models("prefetch", "prefetchu", "applypriority")
def _hint(compiler: Compiler, instruction: Instruction) -> Code:
    return lambda _: None


@models("createpolicy_fractional", "createpolicy_fraction", "createpolicy_range")
def _policy(compiler: Compiler, instruction: Instruction) -> Code:
    assign = writer(compiler, instruction, "cache_policy")
    return lambda threads: assign(threads, constant(0, np.uint64))


@models(*CP_ASYNC_FORMS)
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


@models("cp_async_commit_group", "cp_async_wait_group", "cp_async_wait_all")
def _groups(compiler: Compiler, instruction: Instruction) -> Code:
    if instruction.name.endswith("commit_group"):
        return copies.commit_copies
    if instruction.name.endswith("wait_group"):
        return copies.wait_code(int(instruction.call.args[0]))
    wait = copies.wait_code(0)
    return lambda threads: (copies.commit_copies(threads), wait(threads))  # type: ignore[func-returns-value]
