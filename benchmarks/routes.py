"""A staged loop by each route that its copies can take: python -m benchmarks.routes"""

from tvm.script import tirx as T

from tvm_memaccess.core.choices import KEY, Choice
from tvm_memaccess.runtime import gpu

from .measure import built, table, target, timed

ELEMENTS = 1 << 26
LOOPS = [(132, 1, 1, "float32"), (132, 4, 1, "float32"), (132, 4, 16, "float32"), (1056, 4, 1, "float32")]
LOOPS += [(132, 1, 1, "float16"), (132, 4, 1, "float16"), (264, 1, 1, "float16")]


def staged_sum(blocks, turns, rows, dtype):
    """Each block sums float32 tiles of `turns` times 4 KB, which it gathers from that many rows."""
    tile = 1024 * turns
    tiles, width = ELEMENTS // (blocks * tile), tile // rows

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((blocks, rows, tiles * width), dtype), B: T.Buffer((blocks, 256), "float32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(blocks, "blockIdx.x"):
            for t in T.thread_binding(256, "threadIdx.x"):
                S = T.alloc_buffer((tile,), "float32", scope="shared")
                total = T.float32(0)
                for k in range(tiles):
                    for i in range(turns):
                        at = T.meta_var((i * 256 + t) * 4)
                        for v in T.vectorized(4):
                            S[at + v] = T.Cast("float32", A[b, at // width, k * width + at % width + v])
                    for j in range(4 * turns):
                        total += S[tile - 1 - j * 256 - t]
                B[b, t] = total

    return main, (blocks, rows, tiles, width)


def main():
    target()
    import cupy

    rows = []
    for blocks, turns, count, dtype in LOOPS:
        func, shape = staged_sum(blocks, turns, count, dtype)
        data = cupy.random.random(shape, "float32").astype(dtype)
        wanted = data.sum(2, dtype="float32").reshape(blocks, -1, 256).sum(1)[:, ::-1]
        choices = {"synchronous": Choice(stages=1), "registers": Choice()}
        if dtype == "float32":
            choices = {"synchronous": Choice(stages=1), "cp.async": Choice(), "bulk": Choice(via="bulk")}
        inputs = [data.reshape(blocks, count, -1)]
        times = timed(
            {name: built(func.with_attr(KEY, c.encode()), inputs, wanted) for name, c in choices.items()}
        )
        cells = (
            f"{times[name].micros:.1f}" if name in times else ""
            for name in ("synchronous", "cp.async", "bulk", "registers")
        )
        spread = max(time.spread for time in times.values())
        rows.append([f"{4 * turns} KB from {count} x {dtype}", blocks, *cells, f"{spread:.1%}"])
    table(
        [
            "tile, and its rows",
            "blocks",
            "synchronous µs",
            "`cp.async` µs",
            "bulk µs",
            "registers µs",
            "spread",
        ],
        rows,
    )
    print(gpu.device_name())


if __name__ == "__main__":
    main()
