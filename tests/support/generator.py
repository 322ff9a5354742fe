"""Random kernels, as TensorIR script, that use shared memory in the ways that the passes rewrite."""

import json
from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

SYNC = 'T.tvm_storage_sync("shared")'
BLOCKS, LENGTH = 2, 1 << 15
ARRAYS = ("A", "Alias", "Source", "Staged")
SHAPES = [
    (128, 1, 1),
    (32, 1, 1),
    (64, 1, 1),
    (32, 4, 1),
    (256, 1, 1),
    (64, 2, 1),
    (48, 1, 1),
    (20, 1, 1),
    (16, 4, 1),
    (8, 2, 4),
    (32, 3, 1),
    (12, 6, 1),
]


class Writer:
    """Every index stays in bounds. `acc` sums what a thread reads, weighted so that order shows."""

    out_rows = BLOCKS

    def __init__(self, rng):
        self.rng, self.lines, self.names = rng, [], 0
        self.shape = rng.choice(SHAPES)
        self.threads = int(np.prod(self.shape))
        self.dtype = rng.choice(["int32", "int32", "int16", "float32", "int64", "int8"])
        self.buffers, self.wanderlust, self.requests = [], rng.choice([0, 0, 0.3, 0.7]), {}
        self.noalias, self.choice = self.chance(0.8), {}

    def chance(self, probability):
        return self.rng.choice(range(20)) < probability * 20

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def emit(self, depth, line):
        self.lines.append("    " * depth + line)

    def buffer(self, rows, scope=None):
        scope = scope or self.rng.choice(["shared", "shared", "shared.dyn"])
        self.buffers.append((name := self.name("S"), rows * self.threads, scope))
        return name

    def partner(self, loops, distinct=False):
        """Some thread, as a function of `t`. If `distinct`, no two threads have the same."""
        n, k = self.threads, self.rng.choice([*loops, "1", "b"])
        near = ["t", "t", "t ^ 1", "t ^ 3", "t // 4 * 4 + 3 - t % 4", f"t // 4 * 4 + (t + {k}) % 4"]
        far = [f"{n - 1} - t", f"(t + 1) % {n}", f"(t + 32 * {k}) % {n}", f"(t + n) % {n}"]
        if n % 32 == 0:
            near += ["t ^ 31", f"t // 32 * 32 + (t * 5 + {k}) % 32", f"t ^ (1 << {k} % 5)"]
        if n % 128 == 0:
            far += ["t ^ 32", "t ^ 64", "t // 64 * 64 + 63 - t % 64", f"t // 64 * 64 + (t + {k}) % 64"] * 2
        if not distinct:
            near += ["t // 4 * 4", "t // 4 * 4 + (Index[b, t] & 3)", *["t // 32 * 32 + 7"] * (n % 32 == 0)]
            far += [f"Index[b, t] % {n}", "0", f"{k} % {n}", f"T.min(t + 1, {n - 1})"]
        return f"({self.rng.choice(far if self.chance(self.wanderlust) else near)})"

    def element(self, name, rows, loops, own=0.5):
        row = self.rng.choice(
            ["0", str(rows - 1), *(f"({k} + {self.rng.randrange(2)}) % {rows}" for k in loops)]
        )
        column = "t" if self.chance(own) else self.partner(loops, distinct=own > 0.5)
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
                if self.chance(0.3):
                    self.emit(depth, "else:")
                    self.anything(depth + 1, loops, name, rows, budget - 1)

    def fill(self, depth, name, rows):
        k = self.loop(depth, [f"range({rows})"])
        self.emit(depth + 1, f"{name}[{k} * {self.threads} + t] = {self.fresh()}")

    def free_form(self, depth):
        name = self.buffer(rows := self.rng.choice([1, 2, 3]))
        self.fill(depth, name, rows)
        self.anything(depth, [], name, rows, 3)
        self.add(depth, self.element(name, rows, []))

    def exchange(self, depth):
        """Each thread stores a few elements and reads another's."""
        rng, count, loops = self.rng, self.rng.choice([1, 1, 2, 4]), []
        name, guarded = self.buffer(count * 2 + 1), self.chance(0.3)
        if guarded:
            self.fill(depth, name, count * 2 + 1)
        if self.chance(0.6):
            loops, depth = [self.loop(depth, ["range(3)", "range(n)", "T.unroll(2)"])], depth + 1
        base = rng.choice(
            ["0", *(f"{k} % 2 * {count * self.threads}" for k in loops), *(f"{k} % 4" for k in loops)]
        )
        form = rng.choice([f"{{0}} * {count} + {{1}}", f"{{1}} * {self.threads} + {{0}}"])
        guard = guarded and self.condition(loops)
        for thread, reads in (
            (rng.choice(["t", "t", "(t ^ 2)", self.partner([], distinct=True)]), False),
            (self.partner(loops), True),
        ):
            inner = depth
            if guard and self.chance(0.7):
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
        form, afterwards = rng.choice("pppffsste"), self.chance(0.2)
        guarded = form == "s" and self.chance(0.7)
        if afterwards or (form in "st" and not guarded) or self.chance(0.1):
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
        at = f"{rng.choice([start] * (lanes < 8 or skew > 0) + [f'{k} * {tile}'])} + t * {lanes} + {v}"
        target, source = f"{name}[t * {lanes} + {v}]", f"A[b, {at}]"
        fill = f"T.{self.dtype}({rng.choice([0, 0, 7])})"
        if form in "ste":
            self.emit(depth + 2, f"if {'t < 16' if form == 't' else f'{at} < {limit}'}:")
        value = f"T.if_then_else({at} < {limit}, {source}, {fill})" if form == "f" else source
        self.emit(depth + 2 + (form in "ste"), f"{target} = {value}")
        if form == "e":
            self.emit(depth + 2, "else:")
            self.emit(depth + 3, f"{target} = {fill}")
        if self.chance(0.2):
            self.emit(depth + 1, SYNC)
        j = self.loop(depth + 1, ["range(10)"])
        index = f"{self.partner([k, j])} * {lanes} + ({j} + t) % {lanes}"
        if guarded:
            self.emit(depth + 2, f"if {at.split(' + t')[0]} + {index} < {limit}:")
        self.add(depth + 2 + guarded, f"{name}[{index}]")
        if self.chance(0.15):
            self.emit(
                depth + 1,
                f"{rng.choice(['Out[b, t] = acc[0]', f'Alias[b, ({k} + 1) * {tile} + t * {lanes} + {skew}] = {self.fresh()}'])}",
            )
        if afterwards:
            self.anything(depth, [], name, lanes, 1)

    def routed(self, depth):
        """Staged loops that nest, look up their source, compute what they copy, or write it back."""
        rng, lanes = self.rng, self.rng.choice([1, 2, 4])
        name, tile = self.buffer(lanes), lanes * self.threads
        self.choice = rng.choice([{}, {"stages": 2}, {"via": "bulk"}, {"via": "bulk", "stages": 3}])
        k = self.loop(depth, ["range(n)", "range(5)", "range(1, n)"])
        if self.chance(0.3):
            k, depth = f"({k} * 2 + {self.loop(depth + 1, ['range(2)', 'range(1, 3)'])})", depth + 1
        start = rng.choice(
            [f"{k} * {tile}"] * 3 + [f"Index[b, {k}] % 16 * {tile}", f"{k} * {tile} + n", f"{k} * {tile} + 1"]
        )
        back = rng.choice([None] * 4 + [0, 0, 1, 2])
        write = f"{rng.choice(['A', 'Alias'])}[b, {start} + {back} * {tile} + t * {lanes}] = {self.fresh()}"
        if back is not None and self.chance(0.2):
            self.emit(depth + 1, write)
        v = self.loop(depth + 1, [f"range({lanes})", *[f"T.vectorized({lanes})"] * (self.dtype != "int8")])
        at, one = f"{start} + t * {lanes} + {v}", f"T.{self.dtype}(1)"
        x, y = f"A[b, {at}]", f"Source[b, {at}]"
        test = rng.choice(["n == 5", f"{k} < 3", "t < 22", f"{k} * 20 + t < n * 9", "Index[b, t] > 60"])
        arms = rng.choice(
            [(x, y), (x, f"T.{self.dtype}(0)"), (f"T.max({x}, {y})", x), (one, f"T.min({x}, {one})")]
        )
        value = rng.choice(
            [x, x, x, f"T.max({x}, {y})", *[f"T.if_then_else({test}, {arms[0]}, {arms[1]})"] * 2, None]
        )
        target = f"{name}[{rng.choice(['t', 't', 't', '(t ^ t // 4 % 4)', self.partner([], distinct=True)])} * {lanes} + {v}]"
        if "via" in self.choice and self.chance(0.5):  # Only so plain a copy can go in bulk.
            target, value = f"{name}[t * {lanes} + {v}]", y
        if value:
            self.emit(depth + 2, f"{target} = {value}")
        for line, arm in zip((f"if {test}:", "else:"), () if value else arms, strict=False):
            self.emit(depth + 2, line)
            self.emit(depth + 3, f"{target} = {arm}")
        if self.chance(0.2):
            self.emit(depth + 1, SYNC)
        j = self.loop(depth + 1, ["range(10)", "range(40)"])
        self.add(depth + 2, f"{name}[{self.partner([j])} * {lanes} + ({j} + t) % {lanes}]")
        if back is not None:
            self.emit(depth + 1, write)

    def among_warps(self, depth):
        """Pairs of warps exchange values, and the others may stay out of it."""
        if self.threads % 128:
            return self.exchange(depth)
        name, (other, guard) = (
            self.buffer(1),
            self.rng.choice(
                [
                    ("t ^ 32", "True"),
                    ("t ^ 67", "True"),
                    ("63 - t", "t < 64"),
                    ("t // 64 * 64 + Index[b, t] % 64", "True"),
                ]
            ),
        )
        self.emit(depth, f"if {guard}:")
        self.loop(depth + 1, ["range(1)", "range(3)", "range(n)"])
        self.emit(depth + 2, f"{name}[t] = {self.fresh()}")
        return self.add(depth + 2, f"{name}[{other}]")

    def reduction(self, depth):
        """Along some of the axes. The first thread of each team may store the result for all to read."""
        rng, extents = self.rng, dict(zip("xyz", self.shape, strict=True))
        axes = [axis for axis in rng.choice(["x", "x", "xy", "xyz", "y", "xz"]) if extents[axis] > 1] or ["x"]
        rest = [axis for axis in "xyz" if axis not in axes]
        team = (
            " + ".join(f"{a} * {np.prod([1, *map(extents.get, rest[:i])])}" for i, a in enumerate(rest))
            or "0"
        )
        name, total, kind = self.buffer(1), self.name("total"), self.dtype
        self.buffers.append((total, 1, "local"))
        if self.chance(0.4):
            self.loop(depth, ["range(3)", "range(n)"])
            depth += 1
        if self.chance(0.3):
            self.emit(depth, f"if ({team} + n) % 3 > 0:")
            depth += 1
        combiner = rng.choice(["T.max(p, q)", "p ^ q" if "int" in kind else "p + q"])
        self.emit(
            depth, f'with T.attr(T.comm_reducer(lambda p, q: {combiner}, [T.{kind}(0)]), "reduce_scope", 0):'
        )
        wanted = rng.choice(["T.bool(True)", "t % 3 > 0"])
        self.emit(
            depth + 1,
            f"T.tvm_thread_allreduce(T.uint32(1), {self.fresh()}, {wanted}, {total}[0], {', '.join(axes)})",
        )
        if self.chance(0.3):
            return self.add(depth, f"{total}[0]")
        self.emit(depth, f"if {' and '.join(f'{axis} == 0' for axis in axes)}:")
        self.emit(depth + 1, f"{name}[{team}] = {total}[0]")
        return self.add(depth, f"{name}[{team}]")

    def round_trip(self, depth):
        """Each thread fetches rows for itself by cp.async, and waits for them at once."""
        if "ma.commit" in "".join(self.lines):
            return self.hinted(depth)
        rng, rows, size = self.rng, self.rng.choice([1, 3]), self.rng.choice([4, 8, 16])
        size = max(size, np.dtype(self.dtype).itemsize)
        lanes = size // np.dtype(self.dtype).itemsize
        name, i = self.buffer(rows * lanes), self.loop(depth, [f"range({rows})"])
        at, wanted = f"({i} * {self.threads} + t) * {lanes}", f"{i} * 20 + t < n * 9"
        form = rng.choice(["", f", pred={wanted}", f", T.Select({wanted}, T.uint32({size}), T.uint32(0))"])
        ends = f"T.address_of({name}[{at}]), T.address_of(Source[b, {at}])"
        self.emit(depth + 1, f'T.ptx["cp.async.ca.shared.global"]({ends}, {size}{form})')
        self.emit(depth, 'T.ptx["cp.async.commit_group"]()')
        self.emit(depth, 'T.ptx["cp.async.wait_group"](0)')
        self.emit(depth, f"for {i}, {i}v in T.grid({rows}, {lanes}):")
        self.emit(depth + 1, f"if {wanted if 'pred' in form else True}:")
        self.add(depth + 2, f"{name}[{at} + {i}v]")

    def warp_scope(self, depth):
        """An exchange among the threads along threadIdx.x, through a buffer of warp scope."""
        name, width, count = self.name("W"), self.shape[0], self.rng.choice([1, 2])
        self.buffers.append((name, width * count, "warp"))
        i = self.loop(depth, [f"range({count})"])
        self.emit(depth + 1, f"{name}[x * {count} + {i}] = {self.fresh()}")
        other = self.rng.choice([f"{width - 1} - x", "x ^ 1", "2", f"(x + n) % {width}"])
        self.add(depth, f"{name}[({other}) * {count} + {count - 1}]")

    def warp_stage(self, depth):
        """Reads of a run of a buffer that a schedule asks to stage in the warp."""
        if not self.noalias:
            return self.hinted(depth)
        rng, count = self.rng, self.rng.choice([1, 2, 3, 4])
        self.requests["memaccess.warp_stage.0"] = json.dumps(
            {"version": 1, "buffer": "Staged", "block": None}
        )
        k, i = self.loop(depth, ["range(2)", "range(n)"]), self.loop(depth + 1, [f"range({count})"])
        own = rng.choice([f"t * {count} + {i}", f"{i} * {self.threads} + t"])
        other = rng.choice(
            ["({}) ^ 5", "({}) // 8 * 8 + 7 - ({}) % 8", "({}) // 4 * 4", "{} + 1", "({}) * 2"]
        )
        self.emit(depth + 2, f"if {rng.choice(['True', 't % 3 > 0', 't < n * 9'])}:")
        return self.add(depth + 3, f"Staged[b, {k} * 1024 + ({other.replace('{}', own)})]")

    def by_hand(self, depth):
        """A ring of stages that the script fills by ma.copy_async. It leaves the barriers to us."""
        if "cp.async" in "".join(self.lines):  # With both kinds, the kernel counts as synchronised by hand.
            return self.hinted(depth)
        rng, stages = self.rng, self.rng.choice([2, 3])
        lanes = rng.choice([8, 16]) // np.dtype(self.dtype).itemsize
        name, tile, trips = self.buffer(stages * lanes), lanes * self.threads, rng.choice(["5", "n"])
        how = f"{rng.choice(['ma.Policy()', 'ma.KEEP'])}, width={lanes * np.dtype(self.dtype).itemsize}"
        how += rng.choice(["", ", when=t < n * 9, zero_fill=True"])

        def fetch(depth, k):
            ends = f"{name}[({k}) % {stages} * {tile} + t * {lanes}], Source[b, ({k}) % 4 * {tile} + t * {lanes}]"
            self.emit(depth, f"if {k} < {trips}:")
            self.emit(depth + 1, f"ma.copy_async({ends}, {how})")
            self.emit(depth, "ma.commit()")

        fetch(depth + 1, self.loop(depth, [f"range({stages - 1})"]))
        k, early = self.loop(depth, [f"range({trips})"]), self.chance(0.5)
        if early:
            fetch(depth + 1, f"{k} + {stages - 1}")
        self.emit(depth + 1, f"ma.wait({stages - 2 + early})")
        if self.chance(0.3):
            self.emit(depth + 1, SYNC)
        if not early:
            fetch(depth + 1, f"{k} + {stages - 1}")
        self.add(depth + 1, f"{name}[{k} % {stages} * {tile} + {self.partner([k])} * {lanes} + t % {lanes}]")

    def hinted(self, depth):
        self.add(
            depth,
            self.rng.choice(["ma.shuffle(acc[0], xor=3, width=4)", 'ma.warp_reduce(acc[0], "max", width=4)']),
        )
        self.add(
            depth, f"ma.load(Source[b, {self.partner([])}], {self.rng.choice(['ma.STREAM', 'ma.KEEP'])})"
        )

    def parts(self):
        parts = [self.free_form, self.exchange, self.staged, self.reduction, self.among_warps]
        return [
            *parts,
            *parts[:4],
            self.round_trip,
            self.round_trip,
            self.warp_scope,
            self.warp_scope,
            self.warp_stage,
            self.hinted,
            self.by_hand,
            self.by_hand,
            self.warp_stage,
            *[self.routed] * 4,
        ]

    def script(self):
        parts = self.parts()
        for _ in range(self.rng.randint(2, 4)):
            depth = 5
            if self.chance(0.15):
                self.loop(depth, ["range(2)"])
                depth += 1
            self.rng.choice(parts)(depth)
            if self.chance(0.15):
                self.emit(5, SYNC)
        (x, y, z), n = self.shape, self.threads
        self.choice = self.choice | self.rng.choice([{}, {}, {}, {"merge": 2}, {"merge": 2}, {"merge": 4}])
        arrays = "".join(f'{name}: T.Buffer(({BLOCKS}, {LENGTH}), "{self.dtype}"), ' for name in ARRAYS)
        head = [
            "@T.prim_func(s_tir=True)",
            f'def main({arrays}Index: T.Buffer(({BLOCKS}, {n}), "int32"), n: T.int32, Out: T.Buffer(({self.out_rows}, {n}), "int32")):',
            f"    T.func_attr({ {'tirx.noalias': self.noalias, 'memaccess.choice': json.dumps({'version': 1, **self.choice})} })",
            '    with T.sblock("root"):',
            f"      T.sblock_attr({self.requests})",
            f'      for b in T.thread_binding({BLOCKS}, "blockIdx.x"):',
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


@dataclass(frozen=True)
class Kernel:
    script: str
    n: int
    args: list = field(repr=False)


def random_kernel(rng, writer_class=Writer):
    """Without tirx.noalias, `A` and `Alias` are one array."""
    writer = writer_class(rng)
    script, data = writer.script(), np.random.default_rng(0)
    arrays = [data.integers(0, 100, (BLOCKS, LENGTH)).astype(writer.dtype) for _ in ARRAYS]
    arrays[1] = arrays[1 if writer.noalias else 0]
    index, n = data.integers(0, 128, (BLOCKS, writer.threads), np.int32), rng.choice([5, 0, 1, 2, 9])
    return Kernel(script, n, [*arrays, index, n, np.zeros((writer.out_rows, writer.threads), np.int32)])


def kernels():
    """A Hypothesis strategy. Each choice is one of its draws, so that a failure shrinks."""
    return st.randoms(use_true_random=False, note_method_calls=False).map(random_kernel)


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
