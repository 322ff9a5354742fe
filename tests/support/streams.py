"""Random kernels, as TensorIR script, whose blocks, threads, loads and shared buffers can be remapped."""

import json
import math
from dataclasses import dataclass, field

import numpy as np
import tvm

import tvm_memaccess as ma
from tvm_memaccess.simulator.values import numpy_type

DTYPES = (
    ["float32"] * 4 + ["float16"] * 3 + ["float64", "bfloat16", "int32", "int8", "uint8", "int16", "int64"]
)
SHAPES = [(64, 1), (128, 1), (32, 1), (256, 1), (96, 1), (16, 4), (32, 2), (8, 8), (20, 1), (512, 1)]
# So small a card is filled by a few blocks.
TINY = ma.Device(sm_count=1, l2_bytes=50 << 20, shared_bytes_per_sm=228 << 10, threads_per_sm=128)
TABLE = 64  # elements of W and of Index


@dataclass(frozen=True)
class Stream:
    script: str
    args: list = field(repr=False)
    device: ma.Device = TINY


class Writer:
    """`size` is the arrays' length. They end where the kernel's guards do, so a load moved too far faults."""

    def __init__(self, rng):
        self.rng, self.lines, self.dtype = rng, [], rng.choice(DTYPES)
        self.shape, self.noalias = rng.choice(SHAPES), rng.random() < 0.85
        self.threads, self.grid = (
            math.prod(self.shape),
            (rng.choice([8, 16, 13, 6, 19, 32]), rng.choice([1, 1, 2, 3])),
        )
        self.blocks, self.size, self.n = math.prod(self.grid), 0, 0
        self.requests, self.buffers = {}, [("acc", 1, "local")]

    def emit(self, depth, line):
        self.lines.append("    " * depth + line)

    def formula(self, *operands):
        """Sums and products that a compiler could contract in several ways."""
        x, y = (self.rng.choice(operands) for _ in "xy")
        z, w, s = operands[0], f"W[t % {TABLE}]", f"W[{self.rng.randrange(TABLE)}]"
        forms = [f"{z} + {x}", f"{z} * {x} + {y}", f"{z} * {w} - {x} * {y}", f"{w} * {s} + {z}", f"{z} * {x}"]
        forms += [f"{z} - {w} * {w}", f"T.max({z}, {x}) * {s} + {y} * {w}", z]
        if self.dtype == "float32":
            forms += [f"{z} / ({w} * {w} + T.float32(1)) + {x}", f"T.exp({z} * T.float32(0.1)) + {y}"]
        return self.rng.choice(forms)

    def elementwise(self):
        """Each thread has `count` items, in a row or a block's width apart."""
        rng, count = self.rng, self.rng.choice([1, 1, 1, 2, 3, 4, 8, 40])
        items, shift = self.blocks * self.threads * count, rng.choice([0, 0, 0, 1, 4])
        self.n = limit = items - rng.choice([0, 0, 1, 8, 37, self.threads * count + 5])
        self.size, depth = limit + shift + 1, 0
        thread = rng.choice(["t", "t", "t", f"(x * {self.shape[1]} + y)", "(t ^ 1)"])
        if count > 1:
            self.emit(0, f"for j in {rng.choice(['range', 'range', 'T.unroll'])}({count}):")
            thread, depth = rng.choice([f"{thread} * {count} + j", f"j * {self.threads} + {thread}"]), 1
        i = f"(b * {self.threads * count} + {thread})"
        if rng.random() < 0.2:
            self.emit(depth, f"i{rng.choice(['', ': T.let[T.int32]'])} = {i}")
            i = "i"
        if limit < items or rng.random() < 0.2:
            self.emit(depth, f"if {i} < {rng.choice([limit, 'n'])}:")
            depth += 1
        rows = max(limit // 32, 1)
        sources = [
            f"A[{i} + {shift}]",
            f"B[{i}]",
            f"A[{i} + {shift} + 1]",
            f"W[{i} % {rng.choice([8, 63, 64])}]",
        ]
        sources += [
            f"A[Index[{i} // 32 % {TABLE}] % {rows} * 32 + {i} % 32]",
            f"B[{limit - 1} - {i}]",
            f"Out[{i}]",
        ]
        sources += [f"T.if_then_else({i} > 2, B[{i} - 3], W[0])", f"T.Select({i} + 9 < n, B[{i} + 9], W[1])"]
        sources += [f"ma.load(B[{i}], ma.STREAM)", f"A[{i} // n * n + {i} % n]"]
        out = f"Out[{i} + {rng.choice([0, 0, 0, shift])}]" if rng.random() < 0.1 else f"Out[{i}]"
        chosen = [
            sources[0],
            *(s for s in rng.sample(sources[: rng.choice([3, 12])], 2) if "Out" not in s or s == out),
        ]
        if not self.noalias:  # Then Out is B, so a thread may read only its own element of that.
            out, chosen = (
                f"Out[{i}]",
                [sources[0], *(s for s in chosen if "B[" not in s and "Out" not in s), sources[1]],
            )
        if rng.random() < 0.15:
            chosen[0] = f"ma.load({chosen[0]}, ma.STREAM)"
            self.emit(depth, f"ma.store({out}, {self.formula(*chosen)}, ma.STREAM)")
        else:
            self.emit(depth, f"{out} = {self.formula(*chosen)}")
        if rng.random() < 0.25:
            self.emit(depth, f"{out} = {self.formula(out, *chosen)}")

    def own_run(self):
        """Each thread reads and writes its own few elements, in any order and more than once."""
        rng, count = self.rng, self.rng.choice([4, 8, 8, 6, 16])
        self.size, self.n = self.blocks * self.threads * count, rng.randrange(count)
        first = f"(b * {self.threads} + t) * {count}"
        for _ in range(rng.randint(1, 3)):
            length = rng.choice([count, count, count - 1, 2])
            places = rng.sample(range(length), length) if rng.random() < 0.3 else None
            if not places:
                self.emit(0, f"for j in range({length}):")
            names = rng.choices(["A", "A", "B", "Out"], k=2)
            moves = rng.choices(
                ["{}", "{}", "{}", f"({{}} + 1) % {count}", "T.max({} - 1, 0)", "0", "n"], k=2
            )
            guard = rng.choice(
                ["", "", "", "t < 40", "{} < n", "Index[t % 64] > 40", "{} != 2", "Out[{first}] > W[0]"]
            )
            for j in places or ["j"]:
                operands = (
                    f"{name}[{first} + {move.format(j)}]" for name, move in zip(names, moves, strict=True)
                )
                if guard:
                    self.emit(not places, f"if {guard.format(j, first=first)}:")
                self.emit((not places) + bool(guard), f"Out[{first} + {j}] = {self.formula(*operands)}")

    def rows(self):
        """A block passes over its row a few times, with reductions between."""
        rng, trips = self.rng, self.rng.choice([1, 1, 2, 4, 37])
        self.n = length = trips * self.threads - rng.choice([0, 0, 3, self.threads // 2])
        self.size, bound = self.blocks * length, rng.choice([length, length, "n"])
        column = f"k * {self.threads} + t"
        at = rng.choice([f"b * {bound} + {column}"] * 3 + [f"({column}) * {self.blocks} + b"])

        def over_the_row(line):
            self.emit(0, f"for k in range(({bound} + {self.threads - 1}) // {self.threads}):")
            self.emit(1, f"if {column} < {bound}:")
            self.emit(2, line)

        total = "W[0]"
        for name in ("first", "second")[: rng.randint(1, 2)]:
            self.buffers.append((name, 1, "local"))
            self.emit(0, f"acc[0] = T.{self.dtype}(0)")
            over_the_row(f"acc[0] = T.min(acc[0] + ({self.formula(f'A[{at}]', total)}), T.{self.dtype}(9))")
            combiner = rng.choice(["p + q", "T.max(p, q)"])
            self.emit(
                0,
                f'with T.attr(T.comm_reducer(lambda p, q: {combiner}, [T.{self.dtype}(0)]), "reduce_scope", 0):',
            )
            wanted = rng.choice(["T.bool(True)"] * 3 + ["t > b"])
            self.emit(
                1,
                f"T.tvm_thread_allreduce(T.uint32(1), acc[0], {wanted}, {name}[0], {rng.choice(['x', 'x, y'])})",
            )
            total = f"{name}[0]"
        over_the_row(f"Out[{at}] = {self.formula(f'A[{at}]', total, f'B[{at}]')}")

    def tiles(self):
        """Blocks stage tiles, of which neighbours may have one in common, and read them across the banks."""
        rng, count = self.rng, self.rng.choice([2, 4, 8, 16])
        count = min(count, 8192 // self.threads // tvm.DataType(self.dtype).itemsize)
        tile, turns = self.threads * count, rng.choice([1, 1, 5])
        self.size, self.n = self.blocks * tile * turns, self.blocks - rng.choice([0, 1])
        self.emit(0, f"acc[0] = T.{self.dtype}(0)")
        self.emit(0, f"for k in range({turns}):")
        reads = []
        for name, source in (("S", "A"), ("U", "B" if self.noalias else "A"))[: rng.randint(1, 2)]:
            self.buffers.append((name, tile, rng.choice(["shared", "shared", "shared.dyn"])))
            own, block = (
                rng.choice([f"t * {count} + j", f"j * {self.threads} + t"]),
                rng.choice(["b", "bx // 2", "by", "bx"]),
            )
            is_vector = own.startswith("t") and count * tvm.DataType(self.dtype).itemsize <= 16
            self.emit(1, f"for j in {rng.choice(['range', *['T.vectorized'] * is_vector])}({count}):")
            self.emit(2, f"{name}[{own}] = {source}[({block} * {turns} + k) * {tile} + {own}]")
            stride = rng.choice([count, 32, 16, 64])
            reads.append(
                f"{name}[({rng.choice(['t', f'({self.threads - 1} - t)', 't // 2'])} * {stride} + j) % {tile}]"
            )
        if rng.random() < 0.2:
            self.emit(1, 'T.tvm_storage_sync("shared")')
        self.emit(1, f"for j in range({rng.choice([4, 16, 70])}):")
        self.emit(2, f"acc[0] = T.min(acc[0] + ({self.formula(*reads)}), T.{self.dtype}(9))")
        self.emit(0, f"if {rng.choice(['True', 'b < n'])}:")
        self.emit(1, f"Out[b * {self.threads} + t] = acc[0]")

    def script(self):
        rng = self.rng
        rng.choice([self.elementwise] * 3 + [self.own_run, self.rows, self.tiles] * 2)()
        align = rng.choice([64] * 6 + [8])
        arrays = [
            f'{name}: T.Buffer(({self.size},), "{self.dtype}", align={align})' for name in ("A", "B", "Out")
        ]
        arrays += [f'W: T.Buffer(({TABLE},), "{self.dtype}")', f'Index: T.Buffer(({TABLE},), "int32")']
        choice = json.dumps({"version": 1} | rng.choice([{}, {}, {}, {"merge": 2}, {"merge": 4}]))
        (x, y), across = self.shape, rng.choice([self.grid[0], self.grid[0], "across"])
        notes = {"memaccess.coarsen": json.dumps({"version": 1, "factor": 3})} if rng.random() < 0.1 else {}
        head = [
            "@T.prim_func(s_tir=True)",
            f"def main({', '.join(arrays)}, n: T.int32, across: T.int32):",
            f"    T.func_attr({ {'tirx.noalias': self.noalias, 'memaccess.choice': choice} })",
            f'    for by in T.thread_binding({self.grid[1]}, "blockIdx.y"):',
            f'        for bx in T.thread_binding({across}, "blockIdx.x", annotations={notes}):',
            f'            for y in T.thread_binding({y}, "threadIdx.y"):',
            f'                for x in T.thread_binding({x}, "threadIdx.x"):',
        ]
        start = [f"t = T.meta_var(y * {x} + x)", f"b = T.meta_var(by * {self.grid[0]} + bx)"]
        used = (buffer for buffer in self.buffers if f"{buffer[0]}[" in "".join(self.lines))
        start += [f'{s} = T.alloc_buffer(({n},), "{self.dtype}", scope="{scope}")' for s, n, scope in used]
        return "\n".join([*head, *(" " * 20 + line for line in (*start, *self.lines))])


def random_stream(rng):
    """Without tirx.noalias, `B` and `Out` are one array."""
    writer, data = Writer(rng), np.random.default_rng(0)
    script, dtype = writer.script(), numpy_type(tvm.DataType(writer.dtype))

    def draw(size):
        return (data.standard_normal(size) if "float" in writer.dtype else data.integers(0, 5, size)).astype(
            dtype
        )

    a, b, out = (draw(writer.size) for _ in range(3))
    tables = draw(TABLE), data.integers(0, 100, TABLE, np.int32)
    return Stream(script, [a, b, out if writer.noalias else b, *tables, writer.n, writer.grid[0]])
