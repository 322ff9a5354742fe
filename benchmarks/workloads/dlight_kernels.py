"""Ten everyday kernels, unscheduled, so that the baseline gets dlight's schedule."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import te, topi


@dataclass(frozen=True)
class Workload:
    """`reference` takes NumPy or CuPy arrays. `tolerance` is for kernels that accumulate in float16."""

    name: str
    tensors: list
    reference: Callable
    tolerance: float | None = None

    @property
    def func(self):
        return te.create_prim_func(self.tensors)

    def inputs(self, xp):
        rng = xp.random.default_rng(0)
        shapes = ((tuple(map(int, t.shape)), str(t.dtype)) for t in self.tensors[:-1])
        return [rng.standard_normal(shape, dtype=np.float32).astype(dtype) for shape, dtype in shapes]


def add(n):
    a, b = (te.placeholder((n,), "float16", name=name) for name in "AB")
    return Workload(f"add f16 {n}", [a, b, te.compute((n,), lambda i: a[i] + b[i], name="C")], np.add)


def softmax(m, n):
    def reference(a):
        e = np.exp(a - a.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True)

    a = te.placeholder((m, n), "float32", name="A")
    return Workload(f"softmax f32 {m}x{n}", [a, topi.nn.softmax(a, axis=1)], reference)


def rms_norm(m, n):
    def reference(a, w):
        a = a.astype("float32")
        return a / np.sqrt((a * a).mean(1, keepdims=True) + 1e-5) * w

    a, w = te.placeholder((m, n), "float16", name="A"), te.placeholder((n,), "float16", name="W")
    k = te.reduce_axis((0, n), "k")
    s = te.compute((m,), lambda i: te.sum(a[i, k].astype("float32") * a[i, k].astype("float32"), k), name="S")

    def scaled(i, j):
        return (a[i, j].astype("float32") * te.rsqrt(s[i] / n + 1e-5) * w[j].astype("float32")).astype(
            "float16"
        )

    return Workload(f"RMSNorm f16 {m}x{n}", [a, w, te.compute((m, n), scaled, name="O")], reference)


def row_sum(m, n):
    a, k = te.placeholder((m, n), "float32", name="A"), te.reduce_axis((0, n), "k")
    total = te.compute((m,), lambda i: te.sum(a[i, k], k), name="S")
    return Workload(f"row sum f32 {m}x{n}", [a, total], lambda a: a.sum(1))


def transpose(m, n):
    a = te.placeholder((m, n), "float32", name="A")
    return Workload(
        f"transpose f32 {m}x{n}", [a, te.compute((n, m), lambda i, j: a[j, i], name="B")], np.transpose
    )


def _product(name, m, n, depth, dtype, accumulate):
    a, b = te.placeholder((1, m, depth), dtype, name="A"), te.placeholder((n, depth), dtype, name="B")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute(
        (1, m, n),
        lambda z, i, j: te.sum(a[z, i, k].astype(accumulate) * b[j, k].astype(accumulate), k),
        name="C",
    )
    c = c if accumulate == dtype else topi.cast(c, dtype)
    tolerance = 3e-2 if accumulate == "float16" else None
    return Workload(name, [a, b, c], lambda a, b: a.astype("float32") @ b.astype("float32").T, tolerance)


def gemv(n, depth, accumulate="float16"):
    return _product(f"GEMV f16 {n}x{depth}", 1, n, depth, "float16", accumulate)


def matmul(n, dtype):
    return _product(f"matmul {dtype.replace('loat', '')} {n}", n, n, n, dtype, dtype)


def full_size():
    return [
        add(1 << 27),
        softmax(16384, 4096),
        softmax(524288, 128),
        rms_norm(32768, 4096),
        rms_norm(1048576, 128),
        row_sum(131072, 1024),
        transpose(8192, 8192),
        gemv(28672, 8192),
        matmul(4096, "float32"),
        matmul(4096, "float16"),
    ]


def memory_bound():
    """Eight of them. Here the GEMV accumulates in float32, as its peers do."""
    return [*full_size()[:7], gemv(28672, 8192, "float32")]


def small():
    """The same schedules with few blocks, for tests and compute-sanitizer."""
    return [
        add(4096),
        softmax(4, 4096),
        softmax(8, 128),
        rms_norm(4, 4096),
        rms_norm(8, 128),
        row_sum(8, 1024),
        transpose(64, 64),
        gemv(64, 8192),
        matmul(128, "float32"),
        matmul(256, "float16"),
    ]
