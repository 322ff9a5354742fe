"""Runs lowered TensorIR on the CPU, a block at a time, and finds races within the block.

It shares no code with the analysis. Threads run in lockstep, which gives the values that a program
means; `Watcher` then says whether the barriers really force that order.
"""

import itertools
import operator

import numpy as np
import tvm_ffi
from tvm import ir, tirx


class KernelError(AssertionError):
    pass


class Watcher:
    """Who has touched each byte of one allocation since the last barriers."""

    def __init__(self, name, size, warps):
        self.name = name
        # [read or write, warp, byte]: a bit for each lane since __syncwarp, and bit 32 for before that.
        self.lanes = np.zeros((2, warps, size), np.int64)
        self.in_flight = np.zeros(size, bool)
        self.touched = []

    def access(self, writes, threads, places):
        if self.in_flight[places].any():
            raise KernelError(f"{self.name} is accessed while a copy to it is in flight")
        warp, bit = threads // 32, np.int64(1) << threads % 32
        for kind in (0, 1) if writes else (1,):
            seen = self.lanes[kind][:, places]
            seen[warp, np.arange(len(places))] &= 0xFFFFFFFF & ~bit
            if seen.any():
                at = np.flatnonzero(seen.any(0))[0]
                raise KernelError(f"race on byte {places[at]} of {self.name}, thread {threads[at]}")
        np.bitwise_or.at(self.lanes[int(writes)], (warp, places), bit)
        self.touched.append(places)

    def barrier(self, warps=None):
        places = np.unique(np.concatenate([np.zeros(0, int), *self.touched]))
        if warps is None:
            self.lanes[:, :, places], self.touched = 0, []
        else:
            part = np.ix_([0, 1], warps, places)
            self.lanes[part], self.touched = (self.lanes[part] != 0).astype(np.int64) << 32, [places]


def _nonzero(b):
    return np.where(b == 0, 1, b).astype(b.dtype)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, _nonzero(b))) // _nonzero(b)


BINARY = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: _divide,
    tirx.Mod: lambda a, b: np.fmod(a, _nonzero(b)),
    tirx.FloorDiv: lambda a, b: a // _nonzero(b),
    tirx.FloorMod: lambda a, b: a % _nonzero(b),
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.And: operator.and_,
    tirx.Or: operator.or_,
}
MATH = {"tirx.exp": np.exp, "tirx.rsqrt": lambda x: 1 / np.sqrt(x), "prim.likely": lambda x: x}


def _numpy_type(dtype):
    return np.dtype(str(dtype.with_lanes(1)))


def run(func, args, watch=("shared",)):
    """Run `func` in place on NumPy arrays, and return for each argument where its value is defined.

    `watch` names the kinds of memory in which a race is an error. A value is not defined if the thread that
    stored it had read memory that nothing wrote, or that several threads wrote at once.
    """
    machine = _Machine(func, args, watch)
    with np.errstate(all="ignore"):
        machine.host(func.body)
    undefined = (machine.undefined.get(param) for param in func.params)
    return [u is None or ~u.reshape(*arg.shape, -1).any(-1) for u, arg in zip(undefined, args, strict=True)]


class _Machine:
    """A value is an array of shape (threads or 1, vector lanes)."""

    def __init__(self, func, args, watch):
        self.watch, self.rng = watch, np.random.default_rng(0)
        self.values, self.memory, self.watchers, self.undefined = {}, {}, {}, {}
        self.active, self.allocated = np.ones(1, bool), set()
        self.buffers = list(filter(tirx.is_buffer_var, func.params))
        for param, arg in zip(func.params, args, strict=True):
            if tirx.is_buffer_var(param):
                assert arg.flags.c_contiguous
                self.memory[param] = (param, arg.reshape(1, -1).view(np.uint8))
                self.undefined[param] = np.zeros(arg.nbytes, bool)
                sizes = zip(param.shape, arg.shape, strict=True)
                self.values |= {
                    n: np.array([[size]], n.ty.dtype) for n, size in sizes if isinstance(n, ir.Var)
                }
            else:
                self.values[param] = np.array([[arg]], param.ty.dtype)

    def host(self, stmt):
        if isinstance(stmt, tirx.SeqStmt):
            for inner in stmt.seq:
                self.host(inner)
        elif isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent":
            self.launch(stmt)
        elif isinstance(stmt, tirx.AttrStmt):
            self.host(stmt.body)
        else:
            self.execute(stmt)

    def launch(self, kernel):
        bound = {}

        def note(attr):
            if attr.attr_key == "thread_extent":
                bound[str(attr.node.thread_tag)] = attr.node.var, int(self.value(attr.value)[0, 0])

        tvm_ffi.structural_walk(kernel, (tirx.AttrStmt, note))
        axes = [bound[tag] for tag in sorted(bound) if tag.startswith("thread")]
        grid = [bound[tag] for tag in sorted(bound) if tag.startswith("block")]
        self.threads = rest = np.arange(np.prod([1, *(extent for _, extent in axes)]))
        for var, extent in axes:
            self.values[var], rest = (rest % extent).astype(var.ty.dtype)[:, None], rest // extent
        for block in itertools.product(*(range(extent) for _, extent in grid)):
            self.values |= {
                var: np.array([[i]], var.ty.dtype) for (var, _), i in zip(grid, block, strict=True)
            }
            self.active, self.groups, self.watchers = np.ones(len(self.threads), bool), [[]], {}
            for param in self.buffers if "global" in self.watch else ():
                self.watchers[param] = Watcher(
                    param.name, self.memory[param][1].size, -(-len(self.threads) // 32)
                )
            self.allocated, self.misled = set(), ~self.active
            self.execute(kernel)
            if any(self.groups):
                raise KernelError("a copy is still in flight when the kernel ends")
        self.active = np.ones(1, bool)

    def under(self, condition, action):
        outer = self.active
        self.active = outer & condition[:, 0].astype(bool)
        result = action() if self.active.any() else None
        self.active = outer
        return result

    def execute(self, stmt):
        match stmt:
            case tirx.SeqStmt():
                for inner in stmt.seq:
                    self.execute(inner)
            case tirx.AttrStmt():
                self.execute(stmt.body)
            case tirx.Bind():
                self.values[stmt.var] = self.value(stmt.value)
            case tirx.AllocBuffer():
                self.allocate(stmt.buffer)
            case tirx.DeclBuffer():
                self.memory[stmt.buffer] = self.memory[stmt.data.args[0]]
            case tirx.IfThenElse():
                condition = self.value(stmt.condition).astype(bool)
                self.under(condition, lambda: self.execute(stmt.then_case))
                if stmt.else_case is not None:
                    self.under(~condition, lambda: self.execute(stmt.else_case))
            case tirx.For() | tirx.While():
                self.loop(stmt)
            case tirx.BufferStore():
                self.store(stmt)
            case tirx.Evaluate():
                self.value(stmt.value)
            case _:
                raise NotImplementedError(type(stmt))

    def loop(self, stmt):
        outer = self.active
        for i in itertools.count():
            if isinstance(stmt, tirx.For):
                self.values[stmt.loop_var] = self.value(stmt.min) + i
                self.active = self.active & (i < self.value(stmt.extent))[:, 0]
            else:
                self.active = self.active & self.value(stmt.condition)[:, 0].astype(bool)
            if not self.active.any():
                break
            self.execute(stmt.body)
        self.active = outer

    def allocate(self, buffer):
        if buffer in self.allocated:  # TVM hoists allocations out of loops.
            return
        size = buffer.dtype.itemsize * int(np.prod([self.value(n)[0, 0] for n in buffer.shape]))
        rows = len(self.threads) if buffer.scope() == "local" else 1
        self.memory[buffer] = buffer, self.rng.integers(0, 256, (rows, size), np.uint8)
        if buffer.scope() != "global":
            self.allocated.add(buffer)
        if buffer.scope() != "local":
            self.undefined[buffer] = np.ones(size, bool)
        if buffer.scope().startswith("shared") and "shared" in self.watch:
            self.watchers[buffer] = Watcher(buffer.name, size, -(-len(self.threads) // 32))

    def locate(self, buffer, indices, writes):
        """The allocation's bytes, and an index into them of shape (active threads, bytes)."""
        (root, data), size = self.memory[buffer], buffer.dtype.itemsize
        index = self.value(indices[0]).astype(np.int64)
        threads = np.flatnonzero(self.active)
        index = np.broadcast_to(index, (len(self.active), index.shape[1]))[threads]
        places = (index[:, :, None] * size + np.arange(size)).reshape(len(threads), -1)
        if places.min() < 0 or places.max() >= data.shape[1]:
            raise KernelError(f"{buffer.name} is accessed out of bounds")
        if root in self.undefined and writes:
            contested = np.bincount(places.ravel() - places.min())[places - places.min()] > 1
            self.undefined[root][places] = self.misled[threads, None] | contested
        elif root in self.undefined:
            self.misled[threads] |= self.undefined[root][places].any(1)
        if root in self.watchers and writes is not None:
            self.watchers[root].access(writes, np.repeat(threads, places.shape[1]), places.ravel())
        return data, (threads[:, None] * (len(data) > 1), places)

    def load(self, load):
        data, where = self.locate(load.source, load.indices, False)
        result = np.zeros((len(self.active), load.ty.dtype.lanes), _numpy_type(load.ty.dtype))
        result[self.active] = np.ascontiguousarray(data[where]).view(result.dtype)
        return result

    def store(self, store):
        value = self.value(store.value)
        value = np.ascontiguousarray(np.broadcast_to(value, (len(self.active), value.shape[1]))[self.active])
        data, where = self.locate(store.buffer, store.indices, True)
        if isinstance(store.value, ir.Call) and store.value.op.name == "tirx.memaccess.async_copy":
            places, watcher = where[1], self.watchers[self.memory[store.buffer][0]]
            self.require_aligned(places)
            watcher.in_flight[places] = True
            self.groups[-1].append((watcher, np.flatnonzero(self.active), data, where, value.view(np.uint8)))
        else:
            data[where] = value.view(np.uint8)

    def require_aligned(self, places):
        size = places.shape[1]
        if size not in (4, 8, 16) or (places[:, 0] % size).any() or (np.diff(places) != 1).any():
            raise KernelError("cp.async is misaligned")

    def value(self, expr):
        kind = type(expr)
        if kind in BINARY:
            return BINARY[kind](self.value(expr.a), self.value(expr.b))
        match expr:
            case ir.Var():
                return self.values[expr]
            case tirx.IntImm() | tirx.FloatImm():
                return np.array([[expr.value]], expr.ty.dtype)
            case ir.TensorLoad():
                return self.load(expr)
            case tirx.Cast():
                return self.value(expr.value).astype(_numpy_type(expr.ty.dtype))
            case tirx.Not() | tirx.BitwiseNot():
                return ~self.value(expr.a)
            case tirx.Select():
                return np.where(*map(self.value, (expr.condition, expr.true_value, expr.false_value)))
            case tirx.Broadcast():
                return np.repeat(self.value(expr.value), expr.ty.dtype.lanes, 1)
            case tirx.Ramp():
                base = self.value(expr.base)
                return base + self.value(expr.stride) * np.arange(expr.ty.dtype.lanes, dtype=base.dtype)
            case tirx.Let():
                self.values[expr.var] = self.value(expr.value)
                return self.value(expr.body)
        return self.call(expr, expr.op.name, expr.args)

    def either(self, dtype, condition, then, orelse):
        condition, zero = self.value(condition).astype(bool), np.zeros((1, dtype.lanes), _numpy_type(dtype))
        a, b = self.under(condition, then), self.under(~condition, orelse)
        return np.where(condition, zero if a is None else a, zero if b is None else b)

    def call(self, call, name, args):
        match name.rpartition(".")[2]:
            case "if_then_else":
                return self.either(
                    call.ty.dtype, args[0], lambda: self.value(args[1]), lambda: self.value(args[2])
                )
            case "loaded" | "stored":
                return self.value(args[0])
            case "async_copy":
                self.under(
                    self.value(args[1]),
                    lambda: self.require_aligned(self.locate(args[0].source, args[0].indices, None)[1][1]),
                )
                return self.either(call.ty.dtype, args[1], lambda: self.value(args[0]), lambda: None)
            case "commit":
                self.require_whole_block()
                self.groups.append([])
            case "wait":
                self.wait(int(args[0]))
            case "tvm_storage_sync":
                if args[0].value != "warp":
                    self.block_barrier()
            case "syncthreads_or":
                self.block_barrier()
                return np.array([[self.value(args[0]).any()]], np.int64)
            case "sync_warp":
                for watcher in self.watchers.values():
                    watcher.barrier(self.warps_in(args[0]))
            case "any_sync":
                self.warps_in(args[0])
                votes = np.bincount(self.threads // 32, (self.value(args[1])[:, 0] != 0) & self.active)
                return (votes > 0)[self.threads // 32, None].astype(np.int32)
            case "tvm_warp_activemask":
                return self.lanes_present().astype(np.uint32)[:, None]
            case "tvm_warp_shuffle" | "tvm_warp_shuffle_down":
                return self.shuffle(name.endswith("down"), *args[:3])
            case _:
                return MATH[name](self.value(args[0]))
        return None

    def require_whole_block(self):
        if self.watch and not self.active.all():
            raise KernelError("only some threads reach an instruction that needs them all")

    def block_barrier(self):
        self.require_whole_block()
        for watcher in self.watchers.values():
            watcher.barrier()

    def wait(self, pending):
        self.require_whole_block()
        while len(self.groups) > pending + 1:
            group = self.groups.pop(0)
            for watcher, threads, data, where, value in group:
                watcher.in_flight[where[1]] = False
                watcher.lanes[1][:, where[1]] = 0
                watcher.access(True, np.repeat(threads, where[1].shape[1]), where[1].ravel())
                data[where] = value

    def lanes_present(self):
        bits = np.bincount(self.threads // 32, self.active * 2.0 ** (self.threads % 32))
        return bits.astype(np.int64)[self.threads // 32]

    def warps_in(self, mask):
        if ((self.value(mask)[:, 0] != self.lanes_present()) & self.active).any():
            raise KernelError("a mask does not name exactly the lanes that are present")
        return np.unique(self.threads[self.active] // 32)

    def shuffle(self, down, mask, value, lane):
        self.warps_in(mask)
        mine, lane = self.threads % 32, self.value(lane)[:, 0]
        lane = np.where(mine + lane < 32, mine + lane, mine) if down else lane % 32
        source = self.threads - mine + lane
        values = np.broadcast_to(self.value(value), (len(mine), 1))
        present = np.append(self.active, False)[np.minimum(source, len(mine))]
        noise = self.rng.integers(0, 100, values.shape).astype(values.dtype)
        return np.where(present[:, None], values[np.minimum(source, len(mine) - 1)], noise)
