"""Keeps arrays of bool out of vectors. TVM's CUDA gives each element of one two bytes, and memory has one."""

from tvm import ir, tirx

from ...ir.build import loop_like, mapped
from ...ir.nodes import buffer_of, nodes_in
from ..context import Context


def unroll_bool_loops(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def unrolled(loop: tirx.For) -> tirx.For:
        accesses = (
            nodes_in(loop.body, ir.TensorLoad, tirx.BufferStore)
            if loop.kind == tirx.ForKind.VECTORIZED
            else ()
        )
        has_bools = any(buffer_of(access).dtype == "bool" for access in accesses)
        return (
            loop_like(loop, kind=tirx.ForKind.UNROLLED)
            if has_bools and isinstance(loop.extent, tirx.IntImm)
            else loop
        )

    return mapped(func, (tirx.For, unrolled))
