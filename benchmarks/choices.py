"""Times pairs of builds that differ in one choice of ours: python -m benchmarks.choices"""

import statistics
import sys
import textwrap

import tvm_memaccess as ma
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime import gpu, timer
from tvm_memaccess.runtime.program import Program

# isort: split
import tvm

THREADS, LENGTH = 256, 1 << 16
WHOLE_BLOCK = ma.Options(barriers=False)


def kernel(blocks, body):
    """Block `b` has a row of `A`, and thread `t` leaves its `v` in `B`."""
    script = f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer(({blocks}, {LENGTH})), n: T.int32, B: T.Buffer(({blocks}, {THREADS}))):
    T.func_attr({{"tirx.noalias": True}})
    for b in T.thread_binding({blocks}, "blockIdx.x"):
        for t in T.thread_binding({THREADS}, "threadIdx.x"):
            S = T.alloc_buffer(({THREADS},), "float32", scope="shared")
            v = A[b, t]
{textwrap.indent(body, " " * 12)}
            B[b, t] = v
"""
    return tvm.script.from_source(script, {"T": tvm.script.tirx, "ma": ma})


def exchange(other, work="", indent=""):
    return textwrap.indent(
        f"for k in range(n):\n{work}    S[t] = v\n    v = S[{other}] * T.float32(0.5)", indent
    )


def hinted(element):
    return f"ma.load({element}, ma.STREAM)"


def row_sum(load, form="{}"):
    return f"for k in range(n):\n    v += {form.format(load('A[b, k * 256 + t]'))}"


GUARDED = "T.if_then_else(k * 256 + t < n * 255, {}, T.float32(0))"
UNEVEN = "    for j in range(T.Select((k + t // 64) % 4 == 0, n // 8, 0)):\n        v = T.sin(v)\n"

# name: (blocks, the body that is compared with, its options, our body)
PAIRS = {
    "named barrier that six of eight warps pass by": (
        1056,
        None,
        WHOLE_BLOCK,
        "if t < 64:\n" + exchange("63 - t", indent="    "),
    ),
    "named barriers for pairs of warps, one block an SM": (132, None, WHOLE_BLOCK, exchange("t ^ 32")),
    "the same, with the pairs busy in turn": (132, None, WHOLE_BLOCK, exchange("t ^ 32", UNEVEN)),
    "hinted loads in a loop, beside plain ones": (1056, row_sum(str), None, row_sum(hinted)),
    "the same, under a condition": (1056, row_sum(str, GUARDED), None, row_sum(hinted, GUARDED)),
}


def main():
    if reason := gpu.why_no_gpu():
        sys.exit(f"The benchmarks need a GPU, and {reason}.")
    import cupy

    target = cuda_target(gpu.architecture())
    print("| choice | without µs | with µs | ratio | spread |\n|---|--:|--:|--:|--:|")
    for name, (blocks, before, options, body) in PAIRS.items():
        a, launches, results = cupy.random.standard_normal((blocks, LENGTH), "float32"), [], []
        for func, chosen in ((kernel(blocks, before or body), options), (kernel(blocks, body), None)):
            results.append(cupy.full((blocks, THREADS), cupy.nan, "float32"))
            with tvm.transform.PassContext(config={"tirx.enable_fast_math": True}):  # sin only passes time.
                program = Program(func, ma.compile(func, target, options=chosen))
            launches.append(program.bind([a, LENGTH // THREADS, results[-1]]))
            launches[-1]()
        assert (results[0] == results[1]).all()
        samples = timer.sample(launches, 9, False, 0)
        without, with_ = map(statistics.median, samples)
        spread = max((max(times) - min(times)) / statistics.median(times) for times in samples)
        print(f"| {name} | {without:.1f} | {with_:.1f} | {without / with_:.2f} | {spread:.1%} |", flush=True)
    print(f"\n{gpu.device_name()}, warm L2.")


if __name__ == "__main__":
    main()
