"""What compiling costs, beside stock TVM and as programs grow: python -m benchmarks.cost. It needs no GPU."""

import argparse
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tvm

from tvm_memaccess import driver, toolchain
from tvm_memaccess.arch import cuda_target
from tvm_memaccess.options import Options

from .llama import Shape, llama
from .measure import table
from .products import Matmul
from .sweep import Entry

TARGET, MOST = cuda_target("sm_90"), 0.5
ROUNDS = 3


def seconds(work):
    start = time.process_time()
    return work(), time.process_time() - start


def to_cubin(build, mod):
    """Seconds in TVM and our code, and in NVRTC. With a GPU, TVM calls that, and the first has both."""
    executable, lowering = seconds(lambda: build(mod, TARGET))
    source = driver.cuda_source(executable)
    toolchain.to_cubin.cache_clear()
    return lowering, 0 if tvm.cuda().exist else seconds(lambda: toolchain.to_cubin(source, "sm_90"))[1]


def unassembled(mod, target, options=None):
    """`ma.compile`, but for its call of NVRTC."""
    return driver.build(mod, target, options, lambda lowered: driver.executable_of(lowered, target))


def without_rules(mod, target):
    return unassembled(mod, target, Options(rules=False))


def models(names):
    driver.compile_baseline(Matmul(256, 256, 256).func, TARGET)  # The first import of its intrinsics is slow.
    builds, medians = (driver.compile_baseline, unassembled, without_rules), {}
    for name in names:
        if name == "resnet":
            from .resnet import resnet
        mod = llama(Shape(), TARGET)[0] if name == "llama" else resnet()[0]
        rounds = [[to_cubin(build, mod) for build in builds] for _ in range(ROUNDS)]
        medians[name] = np.median(rounds, 0)
    medians["all"] = sum(medians.values())
    rows = []
    for name, times in medians.items():
        stock, ours, passes = (f"{lowering:.1f} + {nvrtc:.1f}" for lowering, nvrtc in times)
        added = times.sum(1) / times[0].sum() - 1
        rows.append([name, stock, ours, f"{added[1]:+.0%}", passes, f"{added[2]:+.0%}"])
    table(["model", "stock TVM s", "`ma.compile` s", "added", "with dlight's schedules s", "added"], rows)
    return added[1]


def statements(count, between="pass"):
    lines = (f"S[t] = x + A[t + {i}]; {between}; x += S[(t + {i}) % 128]" for i in range(count // 2))
    body = "".join(
        f"        {statement}\n" for line in lines for statement in line.split("; ") if statement != "pass"
    )
    return tvm.script.from_source(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((8192,), "int32"), B: T.Buffer((128,), "int32")):
    for t in T.thread_binding(128, "threadIdx.x"):
        S = T.alloc_buffer((128,), "int32", scope="shared")
        x = T.int32(0)
{body}        B[t] = x
""")


def with_barriers(count):
    return statements(count, 'T.tvm_storage_sync("shared")')


def kernels(count):
    entries = (Entry("softmax", 64 + i, 1000, "float32") for i in range(count))
    return tvm.IRModule(
        {f"f{i}": entry.func.with_attr("global_symbol", f"f{i}") for i, entry in enumerate(entries)}
    )


GROWING = {
    "statements": (statements, 200),
    "statements, with barriers": (with_barriers, 200),
    "kernels": (kernels, 20),
}


def peak_megabytes():
    """Unlike `ru_maxrss`, this is not inherited from the parent process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def grown(make, count):
    """Seconds and megabytes. It runs in a process of its own, whose peak memory starts low."""
    mod = make(count)
    before = peak_megabytes()
    _, took = seconds(lambda: unassembled(mod, TARGET))
    return took, peak_megabytes() - before


def growth():
    rows = []
    for name, (make, count) in GROWING.items():
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            small, large = pool.map(grown, [make] * 2, [count, 10 * count])
        rows.append(
            [
                f"{count} {name}",
                *(f"{s:.1f} s, {mb:.0f} MB" for s, mb in (small, large)),
                f"{large[0] / small[0]:.1f}",
            ]
        )
    table(["program", "as it is", "10 times the size", "ratio of the times"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["llama", "resnet", "growth", []], help="by default, all")
    parts = parser.parse_args().parts or ["llama", "resnet", "growth"]
    added = models([part for part in parts if part != "growth"]) if set(parts) - {"growth"} else 0
    if "growth" in parts:
        growth()
    sys.exit(f"Compiling takes over {MOST:.0%} longer than stock TVM's." if added > MOST else 0)


if __name__ == "__main__":
    main()
