"""Loads and stores whose instruction is chosen."""

from __future__ import annotations

from tvm import ir

from ...intrinsics import ops
from .. import access
from ..access import Mode
from ..compiler import Code, Compiler, operation
from ..values import numpy_type


@operation(ops.LD)
def _load(compiler: Compiler, call: ir.Call) -> Code:
    address, _, piece, cached, _ = call.args
    at, site = compiler.pointer(address, writes=False), compiler.site_of_load(address)
    mode, dtype, lanes = Mode(int(piece), cached=bool(cached)), numpy_type(call.ty.dtype), call.ty.dtype.lanes
    return lambda threads: access.load(threads, at(threads), dtype, site, mode, lanes)


@operation(ops.ST)
def _store(compiler: Compiler, call: ir.Call) -> Code:
    address, stored, _, piece = call.args
    at, value, site = compiler.pointer(address, writes=True), compiler.value(stored), compiler.site
    mode = Mode(int(piece))
    return lambda threads: access.store(threads, at(threads), value(threads), site, mode)


@operation("tirx.cuda.ldg")
def _load_through_nc(compiler: Compiler, call: ir.Call) -> Code:
    at, site = compiler.pointer(call.args[0], writes=False), compiler.site_of_load(call.args[0])
    dtype = numpy_type(call.ty.dtype)
    return lambda threads: access.load(threads, at(threads), dtype, site, Mode(cached=True))
