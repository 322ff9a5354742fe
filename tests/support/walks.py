"""Random kernels, as TensorIR script, in which each of a few threads walks through global memory."""

import math

import numpy as np
import tvm

import tvm_memaccess as ma
from tvm_memaccess.simulator.values import numpy_type

from .streams import Stream

DTYPES = ["float32"] * 4 + ["float16"] * 2 + ["int32", "int32", "int8", "uint8", "int64", "bool", "bfloat16"]
SHAPES = [(64, 1), (32, 1), (96, 1), (16, 4), (20, 1)]
# A few blocks leave most of this card idle.
WIDE = ma.Device(sm_count=4, l2_bytes=50 << 20, shared_bytes_per_sm=228 << 10, threads_per_sm=512)


def _update(rng, dtype, total, x):
    """A statement. Some are no reductions, or not exact ones."""
    if dtype == "bool":
        return f"{total} = {rng.choice([f'{total} or {x}', f'{x} and {total}', f'{total} != {x}'])}"
    forms = [f"T.max({total}, {x})", f"T.min({x}, {total})", f"{total} + {x}", f"{total} + {x} * W[k]"]
    forms += [f"T.max({total}, {x} - W[k])", f"T.max({total}, {x}) - {x}", f"T.max({total}, {total} + {x})"]
    if "int" in dtype:
        forms += [f"{total} {operator} {x}" for operator in "&|^*"]
    return f"{total} = {rng.choice(forms)}"


def _work(rng, dtype, items, threads, steps, length):
    at = rng.choice([f"k * {items} + i", f"i * {length} + k"])
    lines = [f"i{rng.choice(['', ': T.let[T.int32]'])} = b * {threads} + t"]
    if rng.random() < 0.6:
        lines = [f"i = T.meta_var(b * {threads} + t)"]
    is_outside = rng.random() < 0.25
    exists = [f"if i < {items}:"]
    total = rng.choice(["Out[i]", "acc[0]"])
    start = [f"{total} = W[0]"] if total == "acc[0]" or rng.random() < 0.5 else []
    body = [_update(rng, dtype, total, f"A[{at}]")]
    if rng.random() < 0.25:
        body = [f"own{rng.choice(['', f': T.let[T.{dtype}]'])} = A[{at}]", _update(rng, dtype, total, "own")]
    first = rng.choice([0, 0, 0, 2])
    if rng.random() < 0.3:
        body = [f"if k == {rng.choice([first, first, 5])}:", f"    {total} = W[2]", *body]
    if rng.random() < 0.25:
        body.append(_update(rng, dtype, f"Out[{items} + i]", f"A[{at}]"))
    if rng.random() < 0.25:
        body = [f"if {rng.choice(['k <= i * 3', 'k % 2 == 0', 'i > 7', 'W[k] != W[1]'])}:", *_indented(body)]
    end = ["Out[i] = acc[0]"] if total == "acc[0]" else []
    notes = rng.choice([{}, {}, {"pragma_vectorize": 1}, {"pragma_auto_unroll_max_step": 16}])
    loop = f"for k in T.serial({first}, {steps}, annotations={notes}):"
    if is_outside:
        return [*lines, *exists, *_indented([*start, loop, *_indented(body), *end])]
    start, body, end = (exists + _indented(part) if part else [] for part in (start, body, end))
    return [*lines, *start, loop, *_indented(body), *end]


def _indented(lines):
    return ["    " + line for line in lines]


def _values(dtype, size):
    """Floats include NaN and both zeros, in places so many that a whole walk has nothing else."""
    data = np.random.default_rng(0)
    if dtype == "bool":
        return data.random(size) < 0.002
    values = data.standard_normal(size) if "float" in dtype else data.integers(0, 100, size) | 1
    if "float" in dtype:
        values[size // 2 :] = np.where(data.random(size - size // 2) < 0.5, -0.0, 0.0)
        values[size * 7 // 8 :] = np.nan
    return values.astype(numpy_type(tvm.DataType(dtype)))


def random_walk(rng):
    dtype = rng.choice(DTYPES)
    x, y = shape = rng.choice(SHAPES)
    threads = math.prod(shape)
    blocks = rng.choice([1, 1, 2, 3])
    items = blocks * threads - rng.choice([0, 0, 3, 8])
    length = rng.choice([320, 301, 264])
    sizes = {"A": items * length, "W": length, "Out": 2 * items}
    arrays = ", ".join(f'{name}: T.Buffer(({size},), "{dtype}")' for name, size in sizes.items())
    work = _work(rng, dtype, items, threads, rng.choice([length, length, "n"]), length)
    head = [
        "@T.prim_func(s_tir=True)",
        f"def main({arrays}, n: T.int32, across: T.int32):",
        '    T.func_attr({"tirx.noalias": True})',
        f'    for b in T.thread_binding({rng.choice([blocks] * 3 + ["across"])}, "blockIdx.x"):',
        f'        for y in T.thread_binding({y}, "threadIdx.y"):',
        f'            for x in T.thread_binding({x}, "threadIdx.x"):',
    ]
    start = [f"t = T.meta_var(y * {x} + x)", f'acc = T.alloc_buffer((1,), "{dtype}", scope="local")']
    script = "\n".join([*head, *(" " * 16 + line for line in (*start, *work))])
    args = [_values(dtype, size) for size in sizes.values()]
    args[1] = args[0][:length].copy()
    return Stream(script, [*args, rng.choice([length, length, length - 7, 5]), blocks], WIDE)
