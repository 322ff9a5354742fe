"""Matmuls and convolutions, unscheduled, for benchmarks and tests."""

from dataclasses import dataclass

import numpy as np
from tvm import te, tirx


def _long(size):
    """dlight fails on shapes that mix integer types."""
    return tirx.const(size, "int64") if isinstance(size, int) else size


@dataclass(frozen=True)
class Matmul:
    """C[1, m, n], summed in float32.

    Attributes:
        layout: For A and for B, "k" if the depth is its last axis, and "t" if it is transposed from that.
        symbolic: Those of "m", "n" and "k" that the kernel learns only at run time.
        fused: A bias and a ReLU follow.
    """

    m: int
    n: int
    k: int
    dtype: str = "float16"
    layout: str = "kk"
    symbolic: str = ""
    fused: bool = False

    def __str__(self):
        notes = {"kt": ["B transposed"], "tk": ["A transposed"], "tt": ["both transposed"]}.get(
            self.layout, []
        )
        notes += [f"{self.symbolic} symbolic"] * bool(self.symbolic) + ["bias and ReLU"] * self.fused
        return ", ".join([f"{self.dtype.replace('loat', '')} {self.m}x{self.n}x{self.k}", *notes])

    def shapes(self, m, n, k):
        a, b = ((rows, k) if way == "k" else (k, rows) for rows, way in zip((m, n), self.layout, strict=True))
        return [(1, *a), b, *[(n,)] * self.fused]

    @property
    def func(self):
        m, n, depth = (
            te.var(name, "int64") if name in self.symbolic else _long(getattr(self, name)) for name in "mnk"
        )
        shapes = zip(self.shapes(m, n, depth), ("A", "B", "Bias"), strict=False)
        a, b, *bias = inputs = [
            te.placeholder([_long(n) for n in shape], self.dtype, name=name) for shape, name in shapes
        ]
        k = te.reduce_axis((_long(0), depth), "k")

        def product(z, i, j):
            left, right = (
                a[z, i, k] if self.layout[0] == "k" else a[z, k, i],
                b[j, k] if self.layout[1] == "k" else b[k, j],
            )
            return te.sum(left.astype("float32") * right.astype("float32"), k)

        def finished(z, i, j):
            return (te.max(c[z, i, j] + bias[0][j].astype("float32"), 0) if bias else c[z, i, j]).astype(
                self.dtype
            )

        c = te.compute((_long(1), m, n), product, name="C")
        is_final = self.dtype == "float32" and not bias
        return te.create_prim_func([*inputs, c if is_final else te.compute(c.shape, finished, name="D")])

    def inputs(self, xp):
        rng = xp.random.default_rng(0)
        return [
            rng.standard_normal(s, dtype=np.float32).astype(self.dtype)
            for s in self.shapes(self.m, self.n, self.k)
        ]

    def matrices(self, a, b):
        """As [m, k] and [k, n]."""
        return a[0] if self.layout[0] == "k" else a[0].T, b.T if self.layout[1] == "k" else b

    def reference(self, a, b, *bias):
        a, b = self.matrices(a.astype("float32"), b.astype("float32"))
        return (np.maximum(a @ b + bias[0].astype("float32"), 0) if bias else a @ b)[None]


F32 = "float32"
SQUARE = 4096, 4096, 4096
SKINNY = 128, 8192, 8192
# Each with the least speed-up over stock TVM. Those with 0 must only not be slower.
MATMULS = {
    Matmul(*SQUARE, F32): 2.5,
    Matmul(*SQUARE): 1.6,
    Matmul(*SKINNY, F32): 1.9,
    Matmul(*SKINNY): 1.9,
    Matmul(64, 8192, 8192): 0,
    Matmul(16, 8192, 8192, symbolic="m"): 0,
    Matmul(2000, 4096, 4096, symbolic="m", fused=True): 0,
    Matmul(*SQUARE, layout="kt"): 0,
    Matmul(*SQUARE, layout="tk"): 0,
    Matmul(*SQUARE, F32, "tt"): 0,
    Matmul(4097, 4095, 4099): 0,
    Matmul(1000, 1001, 1003): 0,
    Matmul(1000, 1001, 1003, F32): 0,
    Matmul(127, 4097, 4099): 0,
    Matmul(256, 256, 256): 0,
}
