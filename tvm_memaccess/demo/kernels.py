"""One kernel for each lever. They serve as the demo, as tests and as benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx
from tvm.script import tirx as T

from ..core.policy import STREAM
from ..script.accesses import load, store


@dataclass(frozen=True)
class Example:
    """A demo kernel. `reference` computes its result from one float32 array for each of `shapes`."""

    name: str
    summary: str
    func: tirx.PrimFunc
    shapes: tuple[tuple[int, ...], ...]
    reference: Callable[..., Any]

    def inputs(self, xp: Any) -> list[Any]:
        rng = xp.random.default_rng(0)
        return [rng.random(shape, dtype=np.float32) for shape in self.shapes]


def warp_exchange(blocks: int = 1056, rounds: int = 1000) -> Example:
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((blocks, 256), "float32"), B: T.Buffer((blocks, 256), "float32")) -> None:  # type: ignore
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(blocks, "blockIdx.x"):
            for t in T.thread_binding(256, "threadIdx.x"):
                S = T.alloc_buffer((256,), "float32", scope="shared")
                a = A[b, t]
                v = a
                for _round in range(rounds):
                    S[t] = v
                    v = S[t ^ 31] * T.float32(0.99) + a
                B[b, t] = v

    def reference(a: Any) -> Any:
        v = a = a.reshape(-1, 32)
        for _ in range(rounds):
            v = v[:, ::-1] * np.float32(0.99) + a
        return v.reshape(blocks, 256)

    summary = "Each warp reverses its values through shared memory, round after round."
    return Example("warp exchange", summary, main, ((blocks, 256),), reference)


def staged_loop(blocks: int = 132, tiles: int = 512) -> Example:
    shape = (blocks, tiles, 1024)

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer(shape, "float32"), B: T.Buffer((blocks, 256), "float32")) -> None:  # type: ignore
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(blocks, "blockIdx.x"):
            for t in T.thread_binding(256, "threadIdx.x"):
                S = T.alloc_buffer((1024,), "float32", scope="shared")
                total = T.float32(0)
                for k in range(tiles):
                    for v in T.vectorized(4):
                        S[t * 4 + v] = A[b, k, t * 4 + v]
                    for j in range(4):
                        total += S[j * 256 + t] * S[1023 - j * 256 - t]
                B[b, t] = total

    def reference(a: Any) -> Any:
        return (a * a[..., ::-1]).reshape(blocks, -1, 256).sum(1, dtype="float64")

    summary = "One block an SM stages tile after tile through shared memory."
    return Example("staged loop", summary, main, (shape,), reference)


def table_lookup(length: int = 1 << 26, entries: int = 3 << 20) -> Example:
    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((length,), "float32"),  # type: ignore
        Table: T.Buffer((entries,), "float32"),  # type: ignore
        Y: T.Buffer((length,), "float32"),  # type: ignore
    ) -> None:
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(length // 1024, "blockIdx.x"):
            for t in T.thread_binding(256, "threadIdx.x"):
                for v in T.vectorized(4):
                    store(
                        Y[b * 1024 + t * 4 + v],
                        load(X[b * 1024 + t * 4 + v], STREAM)
                        * Table[b % (entries // 1024) * 1024 + t * 4 + v],
                        STREAM,
                    )

    def reference(x: Any, table: Any) -> Any:
        return x * np.tile(table, -(-length // entries))[:length]

    summary = "Input and output are marked as streams, so that they do not evict a table from L2."
    return Example("table beside a stream", summary, main, ((length,), (entries,)), reference)


LEVERS = {"Barriers": warp_exchange, "Pipelines": staged_loop, "Cache hints": table_lookup}
SMALL = {"Barriers": (2, 20), "Pipelines": (2, 20), "Cache hints": (1 << 14, 3 << 10)}  # for the simulator
