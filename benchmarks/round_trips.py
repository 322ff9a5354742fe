"""Times a split-K reduction with and without its trip through shared memory.

python -m benchmarks.round_trips
"""

import statistics
import sys

import tvm_memaccess as ma
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime import gpu, timer
from tvm_memaccess.runtime.program import Program

# isort: split
from tvm.script import tirx as T

from schedules import split_k_reduce

COLUMNS = 4096
SIZES = [(slices, rows) for slices in (2, 8, 16) for rows in (17, 255, 4095)]
KEEP = ma.Options(shuffles=False)


def asynchronous(slices, rows):
    """The schedule's kernel as Marlin writes it: predicated cp.async, and an immediate wait."""
    shape = (rows, COLUMNS)

    @T.prim_func(s_tir=True)
    def main(Partial: T.Buffer((slices, *shape), "float16"), C: T.Buffer(shape, "float16")):
        T.func_attr({"tirx.noalias": True})
        for row_tile in T.thread_binding(T.ceildiv(rows, 4), "blockIdx.y"):
            for column_tile in T.thread_binding(COLUMNS // 256, "blockIdx.x"):
                for y in T.thread_binding(4, "threadIdx.y"):
                    for x in T.thread_binding(32, "threadIdx.x"):
                        i, j = T.meta_var((row_tile * 4 + y, column_tile * 256 + x * 8))
                        S = T.alloc_buffer((slices, 4, 256), "float16", scope="shared")
                        total = T.alloc_buffer((8,), "float32", scope="local")
                        for k in T.unroll(slices):
                            T.ptx["cp.async.cg.shared.global"](
                                T.address_of(S[k, y, x * 8]),
                                T.address_of(Partial[k, i, j]),
                                16,
                                pred=i < rows,
                            )
                        T.ptx["cp.async.commit_group"]()
                        T.ptx["cp.async.wait_group"](0)
                        if i < rows:
                            for v in T.unroll(8):
                                total[v] = T.float32(0)
                            for k, v in T.grid(slices, 8):
                                total[v] += T.Cast("float32", S[k, y, x * 8 + v])
                            for v in T.vectorized(8):
                                C[i, j + v] = T.Cast("float16", total[v])

    return main


def main():
    if reason := gpu.why_no_gpu():
        sys.exit(f"The benchmarks need a GPU, and {reason}.")
    import cupy

    target = cuda_target(gpu.architecture())
    print(
        "| slices | rows | shared µs | forwarded µs | ratio | cp.async µs | by default µs | ratio | spread |"
    )
    print("|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    for slices, rows in SIZES:
        forms = [
            (split_k_reduce.schedule(slices, rows, COLUMNS, forward=False).mod, KEEP),
            (split_k_reduce.schedule(slices, rows, COLUMNS).mod, None),
            (asynchronous(slices, rows), KEEP),
            (asynchronous(slices, rows), None),
        ]
        partial = cupy.random.standard_normal((slices, rows, COLUMNS), "float32").astype("float16")
        launches = []
        for mod, options in forms:
            result = cupy.full((rows, COLUMNS), cupy.nan, "float16")
            launches.append(Program(mod, ma.compile(mod, target, options=options)).bind([partial, result]))
            launches[-1]()
            cupy.testing.assert_allclose(result, split_k_reduce.reference(partial), 2e-3, 2e-3)
        samples = timer.sample(launches, 9, False, 0)
        a, b, c, d = map(statistics.median, samples)
        spread = max((max(times) - min(times)) / statistics.median(times) for times in samples)
        pairs = " | ".join(f"{x:.1f} | {y:.1f} | {x / y:.2f}" for x, y in ((a, b), (c, d)))
        print(f"| {slices} | {rows} | {pairs} | {spread:.1%} |", flush=True)
    print(f"\n{gpu.device_name()}, warm L2.")


if __name__ == "__main__":
    main()
