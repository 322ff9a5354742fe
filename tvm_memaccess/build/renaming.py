"""Builds that do not depend on a function's name: it is built under a placeholder, and then renamed."""

import dataclasses
import re
import struct

import tvm
from tvm import tirx
from tvm_ffi.serialization import from_json_graph_str, to_json_graph_str

from ..core.decisions import Decision
from ..ir.nodes import is_kernel, prim_funcs
from .kernel import Built

# It is long, so that a name fits in its place in a cubin.
PLACEHOLDER = "ma_function_" + "x" * 148

_SYMBOL = "global_symbol"
_NAME = re.compile(rf"[A-Za-z_][A-Za-z0-9_]{{0,{len(PLACEHOLDER) - 1}}}")
_STRING_TABLE = 3  # the type of an ELF section


def anonymous(unit: tvm.IRModule) -> tvm.IRModule | None:
    """The unit under the placeholder, if it is one public function whose name C accepts."""
    functions = prim_funcs(unit)
    if len(functions) != 1:
        return None
    name, func = functions[0]
    if func.attrs.get(_SYMBOL) != name or not _NAME.fullmatch(name):
        return None
    return tvm.IRModule({PLACEHOLDER: func.with_attr(_SYMBOL, PLACEHOLDER)}, attrs=unit.attrs)


def renamed(built: Built, name: str) -> Built:
    """What the function of that name would have been built into."""

    def decision(old: Decision) -> Decision:
        return dataclasses.replace(old, function=name, message=old.message.replace(PLACEHOLDER, name))

    def module(old: tvm.IRModule | None) -> tvm.IRModule | None:
        if old is None:
            return None
        functions = {each.replace(PLACEHOLDER, name): _function(func, name) for each, func in prim_funcs(old)}
        return tvm.IRModule(functions, attrs=old.attrs)

    scheduled = built.scheduled[PLACEHOLDER].with_attr(_SYMBOL, name)
    return Built(
        scheduled=tvm.IRModule({name: scheduled}, attrs=built.scheduled.attrs),
        lowered=module(built.lowered),
        split=module(built.split),
        decisions=[decision(old) for old in built.decisions],
        expected={decision(old): ptx for old, ptx in built.expected.items()},
        kernels=module(built.kernels),
        cubin=built.cubin and _cubin(built.cubin, name),
        warnings=[message.replace(PLACEHOLDER, name) for message in built.warnings],
    )


def _function(func: tirx.PrimFunc, name: str) -> tirx.PrimFunc:
    """A kernel has the name only as its symbol. A host function also has it in its launches and errors."""
    if is_kernel(func):
        return func.with_attr(_SYMBOL, func.attrs[_SYMBOL].replace(PLACEHOLDER, name))
    return from_json_graph_str(to_json_graph_str(func).replace(PLACEHOLDER, name))


def _cubin(cubin: bytes, name: str) -> bytes:
    """Rewrites the ELF file's string tables. Each string is padded with zeros, so that nothing moves."""

    def padded(string: re.Match[bytes]) -> bytes:
        return string[0].replace(PLACEHOLDER.encode(), name.encode()).ljust(len(string[0]), b"\0")

    result = bytearray(cubin)
    first_header, header_size, count = struct.unpack_from("<40xQ10xHH", cubin)
    for header in range(first_header, first_header + count * header_size, header_size):
        kind, start, size = struct.unpack_from("<4xI16xQQ", cubin, header)
        if kind == _STRING_TABLE:
            result[start : start + size] = re.sub(rb"[^\0]+", padded, cubin[start : start + size])
    return bytes(result)
