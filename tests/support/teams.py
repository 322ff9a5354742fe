"""Random kernels, as TensorIR script, whose threads work together on a row and can be folded."""

import json
import math

import numpy as np
import tvm

from tvm_memaccess.simulator.values import numpy_type

from .streams import Stream

DTYPES = ["float32"] * 5 + ["float16"] * 2 + ["float64", "int32", "bfloat16", "int8"]
SHAPES = [
    (256, 1),
    (128, 1),
    (64, 1),
    (32, 1),
    (96, 1),
    (384, 1),
    (1024, 1),
    (16, 4),
    (64, 2),
    (8, 8),
    (48, 1),
]
SYNC = 'T.tvm_storage_sync("shared")'


class Writer:
    """A block passes over its row a few times. Between the passes, its threads exchange `acc`."""

    def __init__(self, rng):
        self.rng = rng
        self.lines = []
        self.dtype = rng.choice(DTYPES)
        self.shape = rng.choice(SHAPES)
        self.threads = math.prod(self.shape)
        self.blocks = rng.choice([8, 16, 13, 6, 32])
        self.team = rng.choice(["x", "x, y"])
        trips = rng.choice([1, 1, 1, 2, 3])
        self.length = trips * self.threads - rng.choice(
            [0, 0, 3, 8, self.threads // 2, self.threads * 7 // 8]
        )
        self.bound = rng.choice([self.length] * 3 + ["n"])
        self.buffers = {"acc": (1, "local")}

    def emit(self, depth, *lines):
        self.lines += ["    " * depth + line for line in lines]

    def number(self, value):
        return f"T.{self.dtype}({value})"

    def buffer(self, size=1, scope="local"):
        name = f"{'S' if scope == 'shared' else 'r'}{len(self.buffers)}"
        self.buffers[name] = size, scope
        return name

    def over_the_row(self, depth, line):
        column = f"k * {self.threads} + t"
        self.emit(depth, f"for k in range(({self.bound} + {self.threads - 1}) // {self.threads}):")
        self.emit(depth + 1, f"if {column} < {self.bound}:")
        self.emit(depth + 2, line.format(f"b * {self.bound} + {column}"))

    def reduction(self, depth):
        """Some combiners neither commute nor associate, so that any other order shows."""
        rng = self.rng
        results = [self.buffer() for _ in range(rng.choice([1, 1, 1, 2]))]
        zero = self.number(0)
        if len(results) == 1:
            formula = rng.choice(["p + q", "p + q", "T.max(p, q)", "T.min(p, q)", "p - q", "p - (q + q)"])
            combiner, values = f"lambda p, q: {formula}, [{zero}]", "acc[0]"
        else:
            combiner = f"lambda p, u, q, v: (p + q, T.Select(p > q, u, v)), [{zero}, {zero}]"
            values = f'acc[0], T.Cast("{self.dtype}", t % 50)'
        wanted = rng.choice(["T.bool(True)"] * 4 + ["t > b"])
        places = ", ".join(f"{result}[0]" for result in results)
        self.emit(depth, f'with T.attr(T.comm_reducer({combiner}), "reduce_scope", 0):')
        arguments = f"T.uint32({len(results)}), {values}, {wanted}, {places}, {self.team}"
        self.emit(depth + 1, f"T.tvm_thread_allreduce({arguments})")
        self.emit(depth, f"acc[0] = {' + '.join(f'{result}[0]' for result in results)}")

    def tree(self, depth):
        rng = self.rng
        shared = self.buffer(self.threads, "shared")
        sync = rng.choice([[], [SYNC]])
        steps = (self.threads - 1).bit_length()
        half = f"({1 << steps - 1} >> step)"
        self.emit(depth, f"{shared}[t] = acc[0]", *sync, f"for step in range({steps}):")
        self.emit(depth + 1, f"if t < {half} and t + {half} < {self.threads}:")
        self.emit(depth + 2, f"{shared}[t] = {shared}[t] + {shared}[t + {half}]")
        self.emit(depth + 1, *sync)
        self.emit(depth, f"acc[0] = {shared}[0]")

    def neighbours(self, depth):
        """It relies on lockstep: a statement reads what it also overwrites."""
        rng = self.rng
        shared = self.buffer(self.threads, "shared")
        other = rng.choice([f"(t + {n}) % {self.threads}" for n in (1, 4, self.threads - 1)] + ["t // 2"])
        condition = rng.choice(["t > 0", "t % 3 == 0", f"{shared}[t] > {self.number(1)}", "b % 2 == 0"])
        self.emit(depth, f"{shared}[t] = acc[0]", f"if {condition}:")
        if rng.random() < 0.5:
            self.emit(
                depth + 1, f"at: T.let[T.int32] = {other}", f"old: T.let[T.{self.dtype}] = {shared}[at]"
            )
            self.emit(depth + 1, f"{shared}[t] = old + {shared}[t]")
        self.emit(depth + 1, f"{shared}[t] = {shared}[t] - {shared}[{other}]", f"acc[0] = {shared}[{other}]")
        self.emit(depth, f"acc[0] = acc[0] + {shared}[{self.threads - 1} - t]")

    def gathered(self, depth):
        """All the threads add up the same few elements."""
        shared = self.buffer(self.threads, "shared")
        total = self.buffer()
        self.emit(depth, f"{shared}[t] = acc[0]", f"{total}[0] = {self.number(1)}", "for j in range(3):")
        self.emit(depth + 1, f"{total}[0] = {total}[0] + {shared}[j * 5]")
        if self.rng.random() < 0.5:
            self.emit(depth, f"{shared}[1] = {shared}[1] + {total}[0]", f"{total}[0] = {shared}[1]")
        self.emit(depth, f"acc[0] = {total}[0]")

    def shuffles(self, depth):
        rng = self.rng
        width = rng.choice([32, 32, 16, 4])
        mode = rng.choice(["xor", "down", "up", "lane"])
        operand = rng.choice(["16 >> step", "1 << step", "3", "n % 8", "t % 5"])
        tvms = f"T.tvm_warp_shuffle_{mode}".removesuffix("_lane")
        calls = [
            f"ma.shuffle(acc[0], {mode}={operand}, width={width})",
            f"{tvms}(T.uint32(0xFFFFFFFF), acc[0], {operand}, {width}, 32)",
            f'ma.warp_reduce(acc[0], "{rng.choice(["sum", "max"])}", width={width})',
        ]
        if rng.random() < 0.3:
            self.emit(depth, f"if t // 32 % 2 == {rng.choice([0, 'b % 2'])}:")
            depth += 1
        self.emit(depth, f"for step in range({rng.choice([1, 2, 5])}):")
        self.emit(depth + 1, f"acc[0] = acc[0] - {rng.choice(calls)}")

    def work(self):
        rng = self.rng
        kinds = [self.reduction] * 4 + [self.tree, self.neighbours, self.gathered]
        if self.threads % 32 == 0 and self.dtype in ("float32", "float64", "int32"):
            kinds += [self.shuffles] * 2
            self.team = "x, y"
        depth = 0
        if rng.random() < 0.2:
            self.emit(0, rng.choice(["if b != 2:", "for turn in range(2):", "if A[b] > A[0]:"]))
            depth = 1
        total = self.number(1)
        for _ in range(rng.randint(1, 2)):
            start = self.buffer()
            self.emit(depth, f"{start}[0] = {total}", f"acc[0] = {self.number(0)}")
            self.over_the_row(depth, f"acc[0] = acc[0] + A[{{}}] * T.min({start}[0], {self.number(1)})")
            rng.choice(kinds)(depth)
            total = "acc[0]"
        if rng.random() < 0.7:
            self.over_the_row(depth, "Out[{0}] = A[{0}] - acc[0]")
        else:
            self.emit(depth, f"if t == {rng.choice([0, 5])}:", "    Out[b] = acc[0]")

    def script(self):
        rng = self.rng
        self.work()
        x, y = self.shape
        size = self.blocks * self.length
        request = json.dumps({"version": 1, "factor": rng.choice([2, 4, 8, 16]) * (1 if x % 3 else 3)})
        notes = {"memaccess.fold": request} if rng.random() < 0.4 else {}
        array = f'T.Buffer(({size},), "{self.dtype}")'
        head = [
            "@T.prim_func(s_tir=True)",
            f"def main(A: {array}, Out: {array}, n: T.int32, across: T.int32):",
            '    T.func_attr({"tirx.noalias": True})',
            f'    for b in T.thread_binding({rng.choice([self.blocks] * 3 + ["across"])}, "blockIdx.x", annotations={notes}):',
            f'        for y in T.thread_binding({y}, "threadIdx.y"):',
            f'            for x in T.thread_binding({x}, "threadIdx.x"):',
        ]
        start = [f"t = T.meta_var(y * {x} + x)"]
        for name, (count, scope) in self.buffers.items():
            start.append(f'{name} = T.alloc_buffer(({count},), "{self.dtype}", scope="{scope}")')
        return "\n".join([*head, *(" " * 16 + line for line in (*start, *self.lines))])


def random_team(rng):
    writer = Writer(rng)
    script = writer.script()
    data = np.random.default_rng(0)
    size = writer.blocks * writer.length
    values = data.standard_normal(size) if "float" in writer.dtype else data.integers(0, 5, size)
    values = values.astype(numpy_type(tvm.DataType(writer.dtype)))
    return Stream(script, [values, np.zeros_like(values), writer.length, writer.blocks])
