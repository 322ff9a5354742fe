"""What compiling costs, beside stock TVM and as programs grow. It needs no GPU."""

import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import tvm
from tvm.support import nvcc

from tvm_memaccess.build import driver
from tvm_memaccess.build.cache import Cache
from tvm_memaccess.build.environment import assembling_through
from tvm_memaccess.build.kernel import Built, Goal, cuda_of
from tvm_memaccess.build.linking import kernels_of
from tvm_memaccess.build.stock import as_stock, compile_baseline
from tvm_memaccess.core.arch import cuda_target

from ..harness.tables import table
from ..workloads import dlight_kernels
from ..workloads.llama import Shape, llama
from ..workloads.products import Matmul
from ..workloads.sweep import Entry

TARGET = cuda_target("sm_90")
ROUNDS = 3
# The targets, as shares of stock TVM's time.
MOST_FOR_A_MODEL = 1
MOST_FROM_THE_CACHE = 0.1
MOST_FOR_A_KERNEL = 1.3


def seconds(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def as_stock_builds_it(mod):
    """Without a GPU, stock TVM leaves NVRTC for later."""
    executable = compile_baseline(mod, TARGET)
    if not tvm.cuda().exist:
        nvcc.compile_cuda(driver.cuda_source(executable), "cubin", "sm_90", compiler="nvrtc")


def model(name, is_changed=False):
    """A changed model has a smaller last layer."""
    if name == "llama":
        return llama(Shape(vocabulary=64000) if is_changed else Shape(), TARGET)[0]
    from ..workloads.resnet import resnet

    return resnet(classes=100 if is_changed else 1000)[0]


def with_the_cache(name, folder, is_changed):
    """Seconds for `ma.compile`, and how many functions it added to the cache."""
    os.environ["TVM_MEMACCESS_CACHE"] = folder
    mod = model(name, is_changed)
    before = set(Path(folder).iterdir())
    took = seconds(lambda: driver.compile(mod, TARGET))[1]
    added = [Cache.configured().read(path.stem) for path in set(Path(folder).iterdir()) - before]
    return took, sum(isinstance(entry, Built) for entry in added)


def models(names):
    """Prints their table, and returns what misses its targets."""
    compile_baseline(Matmul(256, 256, 256).func, TARGET)  # The first import of its intrinsics is slow.
    rows = []
    misses = []
    for name in names:
        stock = np.median([seconds(partial(as_stock_builds_it, model(name)))[1] for _ in range(ROUNDS)])
        rounds = []
        for _ in range(ROUNDS):
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
            ):
                rounds.append(list(pool.map(partial(with_the_cache, name, folder), [False, False, True])))
        (first, functions), (again, _), (changed, rebuilt) = np.median(rounds, 0)
        rows.append(
            [
                name,
                f"{stock:.1f}",
                *(f"{took:.1f} ({took / stock:.2f})" for took in (first, again)),
                f"{changed:.1f}, for {rebuilt:.0f} of {functions:.0f} functions",
            ]
        )
        if first > MOST_FOR_A_MODEL * stock:
            misses.append(name)
        if again > MOST_FROM_THE_CACHE * stock:
            misses.append(f"{name} from the cache")
    table(
        ["model", "stock TVM s", "`ma.compile` s", "from the cache s", "with the last layer changed s"], rows
    )
    return misses


def to_source(mod, pipeline):
    """With a GPU, TVM would also assemble it."""
    with assembling_through(lambda _: b""):
        return driver.cuda_source(tvm.compile(mod, TARGET, tir_pipeline=pipeline))


def single_kernels():
    """dlight's schedules through both TIR pipelines, and then TVM's own call of NVRTC."""
    rows = []
    ratios = []
    for work in dlight_kernels.full_size():
        mod = as_stock(work.func, TARGET)
        rounds = []
        for pipeline in ["default", "memaccess"] * ROUNDS:
            with tempfile.TemporaryDirectory() as os.environ["TVM_MEMACCESS_CACHE"]:
                source, lowering = seconds(partial(to_source, mod, pipeline))
            assembling = seconds(partial(nvcc.compile_cuda, source, "ptx", "sm_90", compiler="nvrtc"))[1]
            rounds.append([lowering, lowering + assembling])
        stock, ours = np.median(rounds[::2], 0), np.median(rounds[1::2], 0)
        ratios.append(ours[1] / stock[1])
        rows.append(
            [work.name, *(f"{a:.2f}, {b:.2f}" for a, b in zip(stock, ours, strict=True)), f"{ratios[-1]:.2f}"]
        )
    table(["kernel", "to CUDA: stock s, ours s", "to PTX: stock s, ours s", "ratio"], rows)
    return ["single kernels"] if np.median(ratios) > MOST_FOR_A_KERNEL else []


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
    _, took = seconds(lambda: cuda_of(kernels_of(driver.build(mod, Goal(TARGET))[1])))
    return took, peak_megabytes() - before


def growth():
    os.environ["TVM_MEMACCESS_CACHE"] = "off"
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


def workloads():
    return {part: [part] for part in ("llama", "resnet", "kernels", "growth")}


def run(chosen, options):
    os.environ["TVM_MEMACCESS_JOBS"] = "1"
    names = [part for part in chosen if part in ("llama", "resnet")]
    misses = models(names) if names else []
    if "kernels" in chosen:
        misses += single_kernels()
    if "growth" in chosen:
        growth()
    return misses
