"""The tensor maps of one kernel, which the host encodes before each launch."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.script import tirx as T

from ...ir import ops
from ...ir.build import when
from ...ir.rings import Axis
from .rings_plan import buffer_at

_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUDA's code for each width in bytes
_PROMOTE_128 = 2  # CUDA's code for a miss bringing 128 bytes into L2
_TF32 = 11  # CUDA's code for float32 that a copy rounds
_LAST = (1 << 31) - 1  # the largest coordinate


class TensorMaps:
    def __init__(self) -> None:
        self.on_host: list[tirx.Stmt] = []
        self._maps: list[tuple[list[Any], ir.Var]] = []

    def of(self, source: ir.Expr, axes: Sequence[Axis], swizzle: int, rounds: bool) -> ir.Var:
        """The map for boxes of that shape in the array at `source`. It `rounds` float32 to TF32, if asked."""
        buffer = buffer_at(source)
        sizes = [axis.size.astype("int64") for axis in axes]
        box = [axis.box for axis in axes]
        strides = [axis.stride.astype("int64") * buffer.dtype.itemsize for axis in axes[1:]]
        key = [source, *sizes, *strides, *box, swizzle, rounds]
        for known, var in self._maps:
            if tvm_ffi.structural_equal(known, key):
                return var
        var = ir.Var(f"{buffer.name}_map", T.handle("tensormap").ty)
        self._maps.append((key, var))
        dtype = f"uint{buffer.dtype.bits}"
        how = {"descriptor_dtype": dtype, "rank": len(axes), "swizzle": _SWIZZLES[swizzle]}
        if rounds:
            how |= {"descriptor_dtype": "float32", "force_cu_dtype": _TF32}
        numbers = *sizes, *strides, *box, *[1] * len(axes)
        encode = tirx.op.tensormap_encode_tiled(var, source, *numbers, l2_promotion=_PROMOTE_128, **how)
        for size in (size for size in sizes if tvm.sym.Analyzer().const_int_bound(size).max_value > _LAST):
            words = ir.StringImm(f"TMA cannot address {buffer.name}: an axis has 2**31 elements or more.")
            self.on_host.append(tirx.AssertStmt(size <= _LAST, ir.StringImm("ValueError"), [words]))
        self.on_host.append(tirx.Bind(var, tirx.tvm_stack_alloca("tensormap", 1)))
        # CUDA has no map for an empty array.
        nonempty = [a.size > 0 for a in axes if tvm.sym.Analyzer().const_int_bound(a.size).min_value < 1]
        self.on_host.append(when(tirx.all(*nonempty) if nonempty else True, tirx.Evaluate(encode)))
        return var

    def prefetch(self) -> list[tirx.Stmt]:
        return [ops.statement(ops.PREFETCH_MAP, var) for _, var in self._maps]
