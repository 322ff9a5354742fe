"""Random kernels, as TensorIR script, that use shared memory in the ways that the passes rewrite."""

import numpy as np

SYNC = 'T.tvm_storage_sync("shared")'
BLOCKS, LENGTH = 2, 1 << 14
SHAPES = [
    (32, 1, 1),
    (64, 1, 1),
    (128, 1, 1),
    (48, 1, 1),
    (20, 1, 1),
    (16, 4, 1),
    (8, 2, 4),
    (32, 3, 1),
    (12, 6, 1),
]


class Writer:
    """Every index stays in bounds. `acc` sums what a thread reads, weighted so that order shows."""

    def __init__(self, rng):
        self.rng, self.lines, self.names = rng, [], 0
        self.shape = rng.choice(SHAPES)
        self.threads = int(np.prod(self.shape))
        self.dtype = rng.choice(["int32", "int32", "int16", "float32", "int64", "int8"])
        self.buffers, self.wanderlust = [], rng.choice([0, 0, 0.3, 0.7])

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def emit(self, depth, line):
        self.lines.append("    " * depth + line)

    def buffer(self, rows):
        scope = self.rng.choice(["shared", "shared", "shared.dyn"])
        self.buffers.append((name := self.name("S"), rows * self.threads, scope))
        return name

    def partner(self, loops):
        """Some thread, as a function of `t`."""
        n, k = self.threads, self.rng.choice([*loops, "1", "b"])
        near = [
            "t",
            "t",
            "t ^ 1",
            "t ^ 3",
            "t // 4 * 4 + 3 - t % 4",
            "t // 4 * 4",
            f"t // 4 * 4 + (t + {k}) % 4",
        ]
        near += ["t // 4 * 4 + (Index[b, t] & 3)"]
        if n % 32 == 0:
            near += [
                "t ^ 31",
                f"t // 32 * 32 + (t * 5 + {k}) % 32",
                f"t ^ (1 << {k} % 5)",
                "t // 32 * 32 + 7",
            ]
        far = [
            f"{n - 1} - t",
            f"(t + 1) % {n}",
            f"(t + 32 * {k}) % {n}",
            f"Index[b, t] % {n}",
            "0",
            f"{k} % {n}",
        ]
        far += [f"T.min(t + 1, {n - 1})", f"(t + n) % {n}"]
        return f"({self.rng.choice(far if self.rng.random() < self.wanderlust else near)})"

    def element(self, name, rows, loops, own=0.5):
        row = self.rng.choice(
            ["0", str(rows - 1), *(f"({k} + {self.rng.randrange(2)}) % {rows}" for k in loops)]
        )
        column = "t" if self.rng.random() < own else self.partner(loops)
        return f"{name}[{row} * {self.threads} + {column}]"

    def condition(self, loops):
        k = self.rng.choice([*loops, "b"])
        return self.rng.choice(
            ["t < 16", "t < 32", "t % 2 == 0", "t == 0", f"{k} % 2 == 0", f"{k} < n", "t < n * 9", "t >= 32",
             "Index[b, t] > 60", "Index[b, 0] > 60", f"{k} * 20 + t < 50", f"t // 32 == {k}"]
        )  # fmt: skip

    def add(self, depth, value):
        self.emit(depth, f'acc[0] = (acc[0] * 3 + T.Cast("int32", {value})) & 1023')

    def fresh(self):
        return f'T.Cast("{self.dtype}", (acc[0] + t * {self.rng.randrange(1, 9)}) % 100)'

    def loop(self, depth, extents):
        self.emit(depth, f"for {(k := self.name('k'))} in {self.rng.choice(extents)}:")
        return k

    def anything(self, depth, loops, name, rows, budget):
        """Loads, stores and barriers under any control flow."""
        for _ in range(self.rng.randint(1, 3)):
            kind = self.rng.choice("wwwrrruiilb" if budget else "wwrru")
            if kind == "w":
                self.emit(depth, f"{self.element(name, rows, loops, 0.7)} = {self.fresh()}")
            elif kind == "r":
                self.add(depth, self.element(name, rows, loops, 0.2))
            elif kind == "u":
                self.emit(
                    depth, f"{self.element(name, rows, loops, 0.9)} = {self.element(name, rows, loops, 0.2)}"
                )
            elif kind == "b":
                self.emit(depth, SYNC if depth == 5 else "acc[0] += 1")
            elif kind == "l":
                extents = [
                    "range(3)",
                    "T.unroll(2)",
                    "range(n)",
                    "range(1, 5)",
                    "range(t % 3)",
                    "range(t // 32 + 1)",
                ]
                self.anything(depth + 1, [*loops, self.loop(depth, extents)], name, rows, budget - 1)
            else:
                self.emit(depth, f"if {self.condition(loops)}:")
                self.anything(depth + 1, loops, name, rows, budget - 1)
                if self.rng.random() < 0.3:
                    self.emit(depth, "else:")
                    self.anything(depth + 1, loops, name, rows, budget - 1)

    def free_form(self, depth):
        name = self.buffer(rows := self.rng.choice([1, 2, 3]))
        if self.rng.random() < 0.8:
            k = self.loop(depth, [f"range({rows})"])
            self.emit(depth + 1, f"{name}[{k} * {self.threads} + t] = {self.fresh()}")
        self.anything(depth, [], name, rows, 3)
        self.add(depth, self.element(name, rows, []))

    def exchange(self, depth):
        """Each thread stores a few elements and reads another's."""
        rng, count, loops = self.rng, self.rng.choice([1, 1, 2, 4]), []
        name = self.buffer(count * 2)
        if rng.random() < 0.6:
            loops, depth = [self.loop(depth, ["range(3)", "range(n)", "T.unroll(2)"])], depth + 1
        base = rng.choice(
            ["0", *(f"{k} % 2 * {count * self.threads}" for k in loops), *(f"{k} % 4" for k in loops)]
        )
        form = rng.choice([f"{{0}} * {count} + {{1}}", f"{{1}} * {self.threads} + {{0}}"])
        guard = rng.choice([None, None, self.condition(loops)])
        for thread, reads in (
            (rng.choice(["t", "t", "(t ^ 2)", self.partner([])]), False),
            (self.partner(loops), True),
        ):
            inner = depth
            if guard and rng.random() < 0.7:
                self.emit(inner, f"if {guard}:")
                inner += 1
            vector = (
                not reads
                and count > 1
                and form.startswith("{0}")
                and "% 4" not in base
                and self.dtype != "int8"
            )
            i = self.loop(inner, [f"range({count})", *[f"T.vectorized({count})"] * vector])
            element = f"{name}[{base} + {form.format(thread, rng.choice([i, i, f'({count - 1} - {i})']) if reads else i)}]"
            if reads:
                self.add(inner + 1, element)
            else:
                self.emit(
                    inner + 1, f'{element} = A[b, t * {count} + {i}] + T.Cast("{self.dtype}", acc[0] % 7)'
                )

    def staged(self, depth):
        """A loop that copies tiles of A to shared memory and reads them."""
        rng, lanes = self.rng, self.rng.choice([1, 2, 4, 8])
        name, tile = self.buffer(lanes), lanes * self.threads
        if rng.random() < 0.25:
            v = self.loop(depth, [f"range({lanes})"])
            self.emit(depth + 1, f"{name}[t * {lanes} + {v}] = {self.fresh()}")
        k = self.loop(depth, ["range(9)", "range(n)", "range(2, 11)", "range(4)", "range(n, 9)"])
        limit, skew = (
            rng.choice([str(tile * 8 + 8), str(tile * 3 + 5), f"n * {tile - 8}"]),
            rng.choice([0, 0, 0, 1, 4]),
        )
        self.emit(depth + 1, f"{(start := self.name('start'))} = {k} * {tile} + {skew}")
        v = self.loop(
            depth + 1, [f"range({lanes})", f"T.vectorized({lanes})" if not skew else f"T.unroll({lanes})"]
        )
        at = f"{rng.choice([start, f'{k} * {tile}'])} + t * {lanes} + {v}"
        target, source = f"{name}[t * {lanes} + {v}]", f"A[b, {at}]"
        fill, form = f"T.{self.dtype}({rng.choice([0, 0, 7])})", rng.choice("ppfsste")
        if form in "ste":
            self.emit(depth + 2, f"if {'t < 16' if form == 't' else f'{at} < {limit}'}:")
        value = f"T.if_then_else({at} < {limit}, {source}, {fill})" if form == "f" else source
        self.emit(depth + 2 + (form in "ste"), f"{target} = {value}")
        if form == "e":
            self.emit(depth + 2, "else:")
            self.emit(depth + 3, f"{target} = {fill}")
        if rng.random() < 0.2:
            self.emit(depth + 1, SYNC)
        j = self.loop(depth + 1, ["range(10)"])
        index = f"{self.partner([k, j])} * {lanes} + ({j} + t) % {lanes}"
        guarded = form == "s" and rng.random() < 0.7
        if guarded:
            self.emit(depth + 2, f"if {at.split(' + t')[0]} + {index} < {limit}:")
        self.add(depth + 2 + guarded, f"{name}[{index}]")
        if rng.random() < 0.15:
            self.emit(
                depth + 1,
                f"{rng.choice(['Out[b, t] = acc[0]', f'A[b, ({k} + 1) * {tile} + t * {lanes}] = {self.fresh()}'])}",
            )
        if rng.random() < 0.3:
            self.anything(depth, [], name, lanes, 1)

    def script(self):
        for _ in range(self.rng.randint(1, 2)):
            depth = 5
            if self.rng.random() < 0.15:
                self.loop(depth, ["range(2)"])
                depth += 1
            self.rng.choice([self.free_form, self.free_form, self.exchange, self.staged])(depth)
        (x, y, z), n = self.shape, self.threads
        head = [
            "@T.prim_func(s_tir=True)",
            f'def main(A: T.Buffer(({BLOCKS}, {LENGTH}), "{self.dtype}"), Index: T.Buffer(({BLOCKS}, {n}), "int32"),'
            f' n: T.int32, Out: T.Buffer(({BLOCKS}, {n}), "int32")):',
            f'    T.func_attr({{"tirx.noalias": {self.rng.random() < 0.8}}})',
            f'    for b in T.thread_binding({BLOCKS}, "blockIdx.x"):',
            f'        for z in T.thread_binding({z}, "threadIdx.z"):',
            f'            for y in T.thread_binding({y}, "threadIdx.y"):',
            f'                for x in T.thread_binding({x}, "threadIdx.x"):',
        ]
        start = [
            f'{s} = T.alloc_buffer(({size},), "{self.dtype}", scope="{scope}")'
            for s, size, scope in self.buffers
        ]
        start += ['acc = T.alloc_buffer((1,), "int32", scope="local")', "acc[0] = 1"]
        start += [f"t{self.rng.choice(['', ': T.let[T.int32]'])} = x + {x} * (y + {y} * z)"]
        return "\n".join(
            [*head, *(" " * 20 + line for line in start), *self.lines, " " * 20 + "Out[b, t] = acc[0]"]
        )


def random_kernel(rng):
    """A script, and arguments for it."""
    writer = Writer(rng)
    script, data = writer.script(), np.random.default_rng(rng.randrange(1 << 30))
    shape = (BLOCKS, writer.threads)
    a, index = (
        data.integers(0, 100, (BLOCKS, LENGTH)).astype(writer.dtype),
        data.integers(0, 128, shape, np.int32),
    )
    return script, [a, index, rng.choice([0, 1, 2, 5, 9]), np.zeros(shape, np.int32)]


def random_global_exchange(rng):
    """The body of a `compiled.kernel` that passes data through B, with barriers of the user's here and there."""

    def statements(loops):
        for _ in range(rng.randint(2, 4)):
            kind = rng.choice("wwrrbbbb" + "lli" * (len(loops) < 2))
            k = rng.choice([*loops, "0"])
            row = rng.choice(["0", "1", f"{k} % 2", f"({k} + 1) % 3", k, f"{k} + 2"])
            element = f"B[b, ({row}) * 128 + ({rng.choice(['t', 't', 't ^ 1', 't ^ 64'])})]"
            if kind in "wrb":
                yield {"w": f"{element} = acc[0] + t", "r": f"acc[0] += {element}"}.get(kind, SYNC)
            else:
                inner = f"k{len(loops)}"
                yield (
                    f"for {inner} in range({rng.choice('n3')}):" if kind == "l" else f"if ({k} + n) % 2 == 0:"
                )
                yield from (f"    {line}" for line in statements([*loops, inner if kind == "l" else k]))

    return "\n".join([*statements([]), "B[b, 3968 + t] = acc[0]"])
