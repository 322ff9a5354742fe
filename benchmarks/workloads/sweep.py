"""Operators, shapes and types on which `ma.rules()` is compared with dlight."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from tvm import te, topi

F16, F32 = "float16", "float32"


@dataclass(frozen=True)
class Operator:
    """`build(m, n, dtype)` gives tensors, of which the last is the output."""

    family: str
    build: Callable
    reference: Callable


@dataclass(frozen=True)
class Entry:
    """`symbolic` names those of "m" and "n" that the kernel learns only at run time."""

    name: str
    m: int
    n: int
    dtype: str
    symbolic: str = ""
    operator: Operator = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "operator", OPERATORS[self.name])

    def __str__(self):
        return f"{self.name} {self.dtype} {self.m}x{self.n}" + f" ({self.symbolic} symbolic)" * bool(
            self.symbolic
        )

    @property
    def func(self):
        m, n = (te.var(name, "int64") if name in self.symbolic else getattr(self, name) for name in "mn")
        return te.create_prim_func(self.operator.build(m, n, self.dtype))

    def inputs(self, xp):
        rng, arrays = xp.random.default_rng(0), []
        for tensor in self.operator.build(self.m, self.n, self.dtype)[:-1]:
            shape, dtype = tuple(map(int, tensor.shape)), str(tensor.dtype)
            high = {"int32": self.m, "uint32": 1 << 32}.get(dtype, 100)
            values = (
                rng.integers(0, high, shape)
                if "int" in dtype
                else rng.standard_normal(shape, dtype=np.float32)
            )
            arrays.append(values.astype(dtype))
        return arrays


def wide(x):
    return x.astype(F32)


def over(shapes, compute, types=None):
    """An operator on inputs whose shapes are spelled with m and n."""

    def build(m, n, dtype):
        sizes = {"m": m, "n": n}
        inputs = [
            te.placeholder([sizes[axis] for axis in shape], (types or {}).get(i, dtype), name=f"In{i}")
            for i, shape in enumerate(shapes.split())
        ]
        return [*inputs, compute(*inputs)]

    return build


def row_sum(x, term=None):
    k = te.reduce_axis((0, x.shape[1]), "k")
    return te.compute(x.shape[:1], lambda i: te.sum(term(i, k) if term else wide(x[i, k]), k), name="Sum")


def rms_norm(x, w):
    total = row_sum(x, lambda i, k: wide(x[i, k]) * wide(x[i, k]))
    scale = te.compute(total.shape, lambda i: te.rsqrt(total[i] / wide(x.shape[1]) + 1e-5), name="Scale")
    return te.compute(
        x.shape, lambda i, j: (wide(x[i, j]) * scale[i] * wide(w[j])).astype(x.dtype), name="Out"
    )


def packed_gemv(m, n, dtype):
    w, x = te.placeholder((m, n // 8), "uint32", name="W"), te.placeholder((n,), dtype, name="X")
    k = te.reduce_axis((0, n), "k")
    weight = te.compute((m, n), lambda i, j: nibble(w[i, j // 8], j), name="Unpacked")
    return [w, x, te.compute((m,), lambda i: te.sum(weight[i, k] * wide(x[k]), k), name="Out")]


def transposed_gemv(w, x):
    k = te.reduce_axis((0, w.shape[0]), "k")
    return te.compute((w.shape[1],), lambda j: te.sum(wide(w[k, j]) * wide(x[k]), k), name="Out")


def transposed_packed_gemv(m, n, dtype):
    w, x = te.placeholder((m // 8, n), "uint32", name="W"), te.placeholder((m,), dtype, name="X")
    weight = te.compute((m, n), lambda i, j: nibble(w[i // 8, j], i), name="Unpacked")
    return [w, x, transposed_gemv(weight, x)]


def nibble(word, position):
    return wide(word >> (position % 8 * 4).astype("uint32") & 15) - 7.5


def unpacked(w):
    nibbles = np.stack([w >> shift & 15 for shift in range(0, 32, 4)], -1)
    return wide(nibbles.reshape(len(w), -1)) - 7.5


def softmax_of(x):
    e = np.exp(wide(x) - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def layer_norm_of(x, gain, bias):
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(1, keepdims=True) + 1e-5) * gain + bias


def each(compute):
    return lambda *inputs: te.compute(inputs[0].shape, lambda i, j: compute(i, j, *inputs), name="Out")


OPERATORS = {
    "add": Operator("element-wise", over("mn mn", topi.add), np.add),
    "silu and multiply": Operator(
        "element-wise",
        over(
            "mn mn",
            each(
                lambda i, j, a, b: (wide(a[i, j]) * te.sigmoid(wide(a[i, j])) * wide(b[i, j])).astype(a.dtype)
            ),
        ),
        lambda a, b: wide(a) / (1 + np.exp(-wide(a))) * b,
    ),
    "widen": Operator("element-wise", over("mn", lambda x: topi.cast(x, F32)), wide),
    "bias": Operator("broadcast", over("mn n", topi.add), np.add),
    "scale rows": Operator(
        "broadcast", over("mn m", each(lambda i, j, a, s: a[i, j] * s[i])), lambda a, s: a * s[:, None]
    ),
    "gather": Operator(
        "gather", over("mn m", each(lambda i, j, a, at: a[at[i], j]), {1: "int32"}), lambda a, at: a[at]
    ),
    "transpose": Operator("transpose", over("mn", topi.transpose), np.transpose),
    "row sum": Operator("row reduction", over("mn", row_sum), lambda x: wide(x).sum(1)),
    "row max": Operator(
        "row reduction",
        over("mn", lambda x: topi.max(x, 1, keepdims=True)),
        lambda x: x.max(1, keepdims=True),
    ),
    "softmax": Operator("normalisation", over("mn", topi.nn.softmax), softmax_of),
    "RMSNorm": Operator(
        "normalisation",
        over("mn n", rms_norm),
        lambda x, w: wide(x) / np.sqrt((wide(x) ** 2).mean(1, keepdims=True) + 1e-5) * w,
    ),
    "layer norm": Operator(
        "normalisation", over("mn n n", lambda *inputs: topi.nn.layer_norm(*inputs, [1])), layer_norm_of
    ),
    "GEMV": Operator(
        "GEMV",
        over("mn n", lambda w, x: row_sum(w, lambda i, k: wide(w[i, k]) * wide(x[k]))),
        lambda w, x: wide(w) @ wide(x),
    ),
    "4-bit GEMV": Operator("GEMV", packed_gemv, lambda w, x: unpacked(w) @ wide(x)),
    "column sum": Operator(
        "column reduction", over("mn", lambda x: topi.sum(topi.cast(x, F32), 0)), lambda x: wide(x).sum(0)
    ),
    "column max": Operator("column reduction", over("mn", lambda x: topi.max(x, 0)), lambda x: x.max(0)),
    "column softmax": Operator(
        "column reduction", over("mn", lambda x: topi.nn.softmax(x, 0)), lambda x: softmax_of(x.T).T
    ),
    "transposed GEMV": Operator("GEMV", over("mn m", transposed_gemv), lambda w, x: wide(x) @ wide(w)),
    "transposed 4-bit GEMV": Operator("GEMV", transposed_packed_gemv, lambda w, x: unpacked(w.T) @ wide(x)),
}

SWEEP = [
    Entry(*row)
    for row in [
        ("add", 8192, 4096, F32),
        ("add", 4099, 4097, F16),
        ("add", 8192, 8192, "int8"),
        ("add", 64, 1024, F16),
        ("add", 4000, 5001, F16, "mn"),
        ("silu and multiply", 4096, 11008, F16),
        ("silu and multiply", 1, 11008, F16),
        ("widen", 8192, 4096, F16),
        ("widen", 100, 1000, "int8"),
        ("bias", 16384, 4096, F16),
        ("bias", 262144, 127, F32),
        ("bias", 8191, 2048, F16, "m"),
        ("bias", 32, 4096, F32),
        ("scale rows", 32768, 1000, F16),
        ("gather", 16384, 4096, F16),
        ("gather", 50257, 768, F32),
        ("gather", 128, 1024, F16),
        ("transpose", 8192, 4096, F16),
        ("transpose", 4000, 1000, F32),
        ("transpose", 4097, 1023, F32),
        ("transpose", 256, 256, F32),
        ("row sum", 1048576, 32, F32),
        ("row sum", 1024, 50257, F16),
        ("row sum", 8, 1 << 20, F32),
        ("row sum", 128, 1000, F32),
        ("row max", 65536, 512, F16),
        ("row max", 8192, 3001, F32, "n"),
        ("softmax", 262144, 127, F32),
        ("softmax", 32768, 1000, F32),
        ("softmax", 512, 50257, F32),
        ("softmax", 32, 1024, F32),
        ("softmax", 16384, 2048, F32, "mn"),
        ("RMSNorm", 8192, 8192, F16, "m"),
        ("RMSNorm", 1, 4096, F16),
        ("RMSNorm", 131072, 256, F32),
        ("layer norm", 32768, 768, F16),
        ("layer norm", 16, 1024, F32),
        ("GEMV", 4096, 4096, F16),
        ("GEMV", 50257, 768, F16),
        ("GEMV", 256, 1024, F16),
        ("4-bit GEMV", 28672, 8192, F16),
        ("4-bit GEMV", 4096, 4096, F16),
        ("column sum", 8192, 4096, F32),
        ("column sum", 1 << 20, 64, F16),
        ("column sum", 50257, 127, F32),
        ("column sum", 16384, 2048, F16, "m"),
        ("column sum", 200, 1000, F32),
        ("column softmax", 64, 262144, F32),
        ("column softmax", 128, 512, F32),
        ("transposed GEMV", 4096, 11008, F16),
        ("transposed GEMV", 512, 768, F16),
        ("transposed 4-bit GEMV", 8192, 8192, F16),
        ("softmax", 4, 128256, F32, "m"),
        ("bias", 8192, 4096, F16, "mn"),
        ("scale rows", 8192, 3001, F32, "n"),
        ("transpose", 5000, 3001, F16),
        ("transpose", 1 << 22, 3, F32),
        ("transpose", 127, 1000, F16),
    ]
]
