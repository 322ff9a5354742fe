"""What compiling costs, beside stock TVM and as programs grow. It needs no GPU."""

import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tvm
from tvm.support import nvcc

from tvm_memaccess.build import driver, toolchain
from tvm_memaccess.core.arch import cuda_target

from ..harness.tables import table
from ..workloads.llama import Shape, llama
from ..workloads.products import Matmul
from ..workloads.sweep import Entry

TARGET, MOST, MOST_CACHED = cuda_target("sm_90"), 1.5, 0.2
ROUNDS = 3


def seconds(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def to_cubin(build, mod):
    """Seconds until there is machine code. Without a GPU, stock TVM leaves NVRTC for later."""
    executable, took = seconds(lambda: build(mod, TARGET))
    if build is driver.compile_baseline and not tvm.cuda().exist:
        took += seconds(
            lambda: nvcc.compile_cuda(driver.cuda_source(executable), "cubin", "sm_90", compiler="nvrtc")
        )[1]
    return took


def unassembled(mod, target):
    """`ma.compile`, but for its cache and its call of NVRTC."""
    return driver.build(mod, target, None, lambda lowered: driver.executable_of(lowered, target))


def model(name):
    if name == "llama":
        return llama(Shape(), TARGET)[0]
    from ..workloads.resnet import resnet

    return resnet()[0]


def with_the_cache(name, folder):
    os.environ["TVM_MEMACCESS_CACHE"], mod = folder, model(name)
    return seconds(lambda: driver.compile(mod, TARGET))[1]


def models(names):
    """Prints their table, and returns what misses its targets."""
    driver.compile_baseline(Matmul(256, 256, 256).func, TARGET)  # The first import of its intrinsics is slow.
    rows, misses = [], []
    for name in names:
        os.environ["TVM_MEMACCESS_CACHE"], mod = "off", model(name)
        rounds = [
            [to_cubin(build, mod) for build in (driver.compile_baseline, driver.compile)]
            for _ in range(ROUNDS)
        ]
        times = stock, ours = np.median(rounds, 0)
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            first, second = pool.map(with_the_cache, [name] * 2, [folder] * 2)
        ratio, share = ours / stock, second / first
        cells = (f"{each:.1f}" for each in times)
        rows.append([name, *cells, f"{ratio:.2f}", f"{second:.1f}", f"{share:.0%}"])
        misses += [name] * int(ratio > MOST) + [f"{name} from the cache"] * (share > MOST_CACHED)
    table(["model", "stock TVM s", "`ma.compile` s", "ratio", "from the cache s", "of a first build"], rows)
    print(f"{toolchain.jobs()} cores")
    return misses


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
    os.environ["TVM_MEMACCESS_JOBS"], rows = "1", []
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


def workloads():
    return {part: [part] for part in ("llama", "resnet", "growth")}


def run(chosen, options):
    names = [part for part in chosen if part != "growth"]
    misses = models(names) if names else []
    if "growth" in chosen:
        growth()
    return misses
