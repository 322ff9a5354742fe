"""Random kernels that also jump, wait for another block, or order a buffer with named barriers."""

from .generator import BLOCKS, SYNC, Writer

ACQUIRE, RELEASE = 'ma.Policy(order="acquire")', 'ma.Policy(order="release")'


class ObstacleWriter(Writer):
    out_rows = BLOCKS + 2  # One has flags, and one the data that they hand over.

    def parts(self):
        plain = [self.exchange, self.staged, self.reduction, self.free_form]
        return [*plain, *plain[:2], self.jumping, self.jumping, self.leaving, self.handover, self.named]

    def jumping(self, depth):
        name = self.buffer(1)
        self.emit(depth, f"{name}[t] = {self.fresh()}")
        k = self.loop(depth, ["range(3)", "range(n)", "range(70)"])
        if is_nested := self.chance(0.3):
            self.emit(depth + 1, f"if {k} % 3 != 1:")
        self.emit(depth + 1 + is_nested, f"if {self.condition([k])}:")
        self.emit(depth + 2 + is_nested, self.rng.choice(["break", "continue"]))
        if self.chance(0.6):
            self.emit(depth + 1, f"{name}[t] = {self.fresh()}")
        self.add(depth + 1, f"{name}[{self.partner([k])}]")

    def leaving(self, depth):
        loops = [self.loop(depth, ["range(2)", "range(n)"])] if self.chance(0.3) else []
        inner = depth + len(loops)
        self.emit(
            inner, f"if {self.rng.choice(['b == 1', 'n > 4', 't >= 32', 't >= 96', 'Index[b, 0] > 60'])}:"
        )
        self.emit(inner + 1, "Out[b, t] = acc[0]")
        self.emit(inner + 1, "T.thread_return()")
        if self.chance(0.5):
            self.emit(inner, SYNC)

    def handover(self, depth):
        """Block 1 waits for block 0. Data passes only the first time, since the flag is not cleared."""
        if depth > 5 or "acquire" in "".join(self.lines) or "return" in "".join(self.lines):
            return self.exchange(depth)
        self.emit(depth, "if b == 0:")
        self.emit(depth + 1, f"Out[{BLOCKS + 1}, t] = acc[0]")
        self.emit(depth + 1, SYNC)
        self.emit(depth + 1, f"ma.store(Out[{BLOCKS}, 0], 1, {RELEASE}, when=t == 0)")
        self.emit(depth, "else:")
        one_waits = self.chance(0.5)
        self.emit(depth + 1, f"if {'t == 0' if one_waits else True}:")
        flag = f"ma.load(Out[{BLOCKS}, 0], {ACQUIRE})"
        if self.chance(0.5):
            self.emit(depth + 2, f"while {flag} == 0:")
            self.emit(depth + 3, "T.cuda.nano_sleep(20)")
        else:
            self.emit(depth + 2, "while True:")
            self.emit(depth + 3, f"if {flag} != 0:")
            self.emit(depth + 4, "break")
        if one_waits:
            self.emit(depth + 1, SYNC)
        return self.add(depth + 1, f"Out[{BLOCKS + 1}, {self.threads - 1} - t]")

    def named(self, depth):
        """The first warp hands values to the second."""
        if self.threads % 64 or depth > 5 or "return" in "".join(self.lines):
            return self.jumping(depth)
        name, number = self.buffer(1), self.names % 15 + 1
        self.emit(depth, "if t < 32:")
        self.emit(depth + 1, f"{name}[t] = {self.fresh()}")
        self.emit(depth + 1, f'T.ptx["bar.arrive"]({number}, 64)')
        self.emit(depth, "elif t < 64:")
        self.emit(depth + 1, f'T.ptx["bar.sync"]({number}, 64)')
        return self.add(depth + 1, f"{name}[63 - t]")
