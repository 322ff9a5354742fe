"""Quantised weights in the forms that people store, each with its exact values."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from tvm import relax, te, tirx

from tvm_memaccess.ir import arithmetic

FP8 = ml_dtypes.float8_e4m3fn
INTERLEAVED = 0, 4, 1, 5, 2, 6, 3, 7  # the nibble of each step along K


def u32(number):
    return tirx.const(number, "uint32") if isinstance(number, int) else number.astype("uint32")


def nibble(word, position):
    return word >> u32(position * 4) & u32(15)


def fields(words, bits, order=None):
    """The numbers in each element, side by side."""
    shifts = np.array(order or range(words.itemsize * 8 // bits)) * bits
    return (words.astype("i8")[..., None] >> shifts & (1 << bits) - 1).reshape(len(words), -1)


@dataclass
class Weights:
    """`element` takes a tensor for each array, and then the row and the step along K."""

    arrays: list
    element: object
    values: np.ndarray

    def unpacked(self, *tensors):
        def compute(*arrays):
            shape = [tirx.const(n, "int64") for n in self.values.shape]
            return te.compute(shape, lambda j, k: self.element(*arrays, j, k), "unpacked")

        return relax.BlockBuilder.current().emit_te(compute, *tensors)


def quantised(form, rows, depth, dtype="float16", group=32, seed=0):
    rng = np.random.default_rng(seed)

    def integers(kind, columns, least=None, most=None):
        info = np.iinfo(kind)
        return rng.integers(least or info.min, most or info.max, (rows, columns), kind, endpoint=True)

    def rounded(x):
        return x.astype("f4").astype(dtype).astype("f8")

    def each(x):
        return x.astype("f8").repeat(group, 1)[:, :depth]

    def half(x):
        return tirx.const(x, dtype) if isinstance(x, int | float) else x.astype(dtype)

    def wide(x):
        return x.astype("float32")

    groups = -(-depth // group)
    scales = (rng.uniform(0.5, 1, (rows, groups)) / depth**0.5 / 4).astype(dtype)
    words, points = integers("uint32", depth // 8), integers("uint8", groups, most=15)
    if form == "words":
        arrays, values = [words, scales], (fields(words, 4) - 7) * each(scales)

        def element(w, s, j, k):
            return (half(nibble(w[j, k // 8], k % 8)) - half(7)) * s[j, k // group]

    elif form == "words along N":
        offsets = rng.uniform(0, 15, scales.shape).astype(dtype)
        arrays = [x.T.copy() for x in (words, scales, offsets)]
        values = rounded(fields(words, 4) - each(offsets)) * each(scales)

        def element(w, s, z, j, k):
            return (half(nibble(w[k // 8, j], k % 8)) - z[k // group, j]) * s[k // group, j]

    elif form == "zero points packed along N":
        packed = rng.integers(0, 1 << 32, (groups, -(-rows // 8)), "uint32")
        arrays = [words.T.copy(), scales.T.copy(), packed]
        values = (fields(words, 4) - each(fields(packed, 4).T[:rows] + 1)) * each(scales)

        def element(w, s, z, j, k):
            point = nibble(z[k // group, j // 8], j % 8) + u32(1)
            return (
                half(nibble(w[k // 8, j], k % 8).astype("int32") - point.astype("int32")) * s[k // group, j]
            )

    elif form == "zero points packed along K":
        packed = integers("uint8", -(-groups // 2))
        arrays, values = [words, scales, packed], (fields(words, 4) - each(fields(packed, 4))) * each(scales)

        def element(w, s, z, j, k):
            point = nibble(z[j, k // (2 * group)].astype("uint32"), k // group % 2)
            return (half(nibble(w[j, k // 8], k % 8)) - half(point)) * s[j, k // group]

    elif form == "interleaved, with a minimum":
        least = (-7 * scales.astype("f4")).astype(dtype)
        arrays, values = (
            [words, scales, least],
            rounded(fields(words, 4, INTERLEAVED) * each(scales)) + each(least),
        )

        def element(w, s, m, j, k):
            return half(nibble(w[j, k >> 3], k % 2 * 4 + (k & 7) // 2)) * s[j, k // group] + m[j, k // group]

    elif form == "bytes, through float32":
        pairs = integers("uint8", depth // 2)
        arrays, values = [pairs, scales, points], (fields(pairs, 4) - each(points)) * each(scales)

        def element(w, s, z, j, k):
            number = tirx.if_then_else(k % 2 < 1, w[j, k // 2] % 16, w[j, k // 2] // 16)
            return half((wide(number) - wide(z[j, k // group])) * wide(s[j, k // group]))

    elif form == "signed nibbles":
        words = words.view("int32")
        arrays, values = [words, scales], ((fields(words, 4) ^ 8) - 8) * each(scales)

        def element(w, s, j, k):
            return half(w[j, k // 8] << (28 - k % 8 * 4).astype("int32") >> 28) * s[j, k // group]

    elif form == "a difference that wraps":
        scales = (scales / 32).astype(dtype)
        arrays, values = [words, scales, points], (fields(words, 4) - each(points)) % 256 * each(scales)

        def element(w, s, z, j, k):
            return (
                half(
                    arithmetic.wrapping_subtract(
                        nibble(w[j, k // 8], k % 8).astype("uint8"), z[j, k // group]
                    )
                )
                * s[j, k // group]
            )

    elif form == "two bits":
        words = integers("uint32", depth // 16)
        arrays, values = [words, scales], (fields(words, 2) - 1.5) * each(scales)

        def element(w, s, j, k):
            return (half(w[j, k // 16] >> u32(k % 16 * 2) & u32(3)) - half(1.5)) * s[j, k // group]

    elif form == "int8 by row":
        numbers, scales = integers("int8", depth), (scales[:, 0] / 16).astype(dtype)
        arrays, values = [numbers, scales], numbers * scales.astype("f8")[:, None]

        def element(w, s, j, k):
            return half(w[j, k]) * s[j]

    elif form == "uint8 with zero points":
        numbers, points, scales = (
            integers("uint8", depth),
            integers("uint8", groups),
            (scales / 16).astype(dtype),
        )
        arrays, values = [numbers, scales, points], (numbers - each(points)) * each(scales)

        def element(w, s, z, j, k):
            return half(w[j, k].astype("int32") - z[j, k // group].astype("int32")) * s[j, k // group]

    else:
        assert form == "fp8 by block"
        numbers, scales = (
            (4 * rng.standard_normal((rows, depth))).astype(FP8),
            scales[::16].astype("f4") * 1.001,
        )
        arrays, values = [numbers, scales], numbers.astype("f8") * each(scales).repeat(16, 0)[:rows]

        def element(w, s, j, k):
            return half(wide(w[j, k]) * s[j // 16, k // group])

    return Weights(arrays, element, rounded(values))


FORMS = [
    "words",
    "words along N",
    "zero points packed along N",
    "zero points packed along K",
    "interleaved, with a minimum",
    "bytes, through float32",
    "signed nibbles",
    "a difference that wraps",
    "two bits",
    "int8 by row",
    "uint8 with zero points",
    "fp8 by block",
]
