"""Bulk copies and tensor copies, between global memory and a block's shared memory."""

import numpy as np
from tvm import ir

from ....ir.nodes import nodes_in
from ....ir.tvm_ptx import Instruction
from ...compiler import Code, Compiler
from ...threads import Threads
from .. import bulk, copies, tensor_maps
from .registers import models

_REFUSED = ("relaxed", "ignore_oob", "cp_mask", "tile::gather4", "tile::scatter4", "cta_group::2")


def _one_by_one(code: Code) -> Code:
    def run(threads: Threads) -> None:
        for row in range(threads.count):
            code(threads.where([row]))

    return run


def _numbers(compiler: Compiler, operands: list[ir.Expr]) -> Code:
    """Code that gives one thread's operands as integers."""
    values, site = list(map(compiler.value, operands)), compiler.site
    return lambda thread: bulk.integers(thread, values, site)


def _ranks(compiler: Compiler, instruction: Instruction) -> Code:
    """Code that gives the blocks to which one thread multicasts, or None."""
    if not instruction.has("multicast::cluster"):
        return lambda _: None
    mask = _numbers(compiler, instruction.operands["cta_mask"])
    return lambda thread: np.flatnonzero(mask(thread)[0] >> np.arange(16) & 1).tolist()


def _pointer(compiler: Compiler, instruction: Instruction, operand: str) -> Code:
    compiler.has_mbarriers = True
    return compiler.pointer(instruction.operands[operand][0], writes=operand in ("dst_mem", "mbar"))


@models("cp_async_bulk_g2s_cta", "cp_async_bulk_g2s_cluster", refusing=_REFUSED)
def _load(compiler: Compiler, instruction: Instruction) -> Code:
    to, source, counter = (_pointer(compiler, instruction, name) for name in ("dst_mem", "src_mem", "mbar"))
    size, ranks = _numbers(compiler, instruction.operands["size"]), _ranks(compiler, instruction)
    site = compiler.site_of_load(instruction.operands["src_mem"][0])
    return _one_by_one(lambda t: bulk.start_load(t, to(t), source(t), size(t)[0], counter(t), site, ranks(t)))


@models("cp_async_bulk_s2g", refusing=_REFUSED)
def _store(compiler: Compiler, instruction: Instruction) -> Code:
    to, source = (_pointer(compiler, instruction, name) for name in ("dst_mem", "src_mem"))
    size = _numbers(compiler, instruction.operands["size"])
    site = compiler.site_of_load(instruction.operands["src_mem"][0])
    return _one_by_one(lambda t: bulk.start_store(t, to(t), source(t), size(t)[0], site))


@models("cp_async_bulk_tensor_g2s_cta", "cp_async_bulk_tensor_g2s_cluster", refusing=_REFUSED)
def _load_box(compiler: Compiler, instruction: Instruction) -> Code:
    to, handle, counter = (_pointer(compiler, instruction, name) for name in ("dst_mem", "tmap", "mbar"))
    corner, ranks = _numbers(compiler, instruction.operands["coords"]), _ranks(compiler, instruction)
    site = compiler.site_of_load(instruction.operands["tmap"][0])
    return _one_by_one(
        lambda t: tensor_maps.load_box(t, to(t), handle(t), corner(t), counter(t), site, ranks(t))
    )


@models("cp_async_bulk_tensor_s2g", refusing=_REFUSED)
def _store_box(compiler: Compiler, instruction: Instruction) -> Code:
    source, handle = (_pointer(compiler, instruction, name) for name in ("src_mem", "tmap"))
    for var in nodes_in(instruction.operands["tmap"][0], ir.Var):
        compiler.written |= compiler.roots_of(var)
    corner = _numbers(compiler, instruction.operands["coords"])
    site = compiler.site_of_load(instruction.operands["src_mem"][0])
    return _one_by_one(lambda t: tensor_maps.store_box(t, source(t), handle(t), corner(t), site))


@models("cp_async_bulk_commit_group")
def _commit(compiler: Compiler, instruction: Instruction) -> Code:
    return lambda threads: copies.commit_copies(threads, is_bulk=True)


@models("cp_async_bulk_wait_group")
def _wait(compiler: Compiler, instruction: Instruction) -> Code:
    pending = int(instruction.operands["group"][0])
    return copies.wait_code(pending, is_bulk=True, sources_only=instruction.has("read"))


@models("cp_async_bulk_prefetch", "cp_async_bulk_tensor_prefetch")
def _prefetch(compiler: Compiler, instruction: Instruction) -> Code:
    return lambda _: None
