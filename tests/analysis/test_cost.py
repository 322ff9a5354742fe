"""The analysis budget, determinism, and compiling from several threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.workloads.products import Matmul
from benchmarks.workloads.sweep import Entry
from tests.support.compiled import arguments, assert_keeps_meaning, barriers, codes, cuda, kernel
from tests.support.generator import SYNC
from tvm_memaccess.analysis import travel
from tvm_memaccess.demo.kernels import staged_loop, warp_exchange
from tvm_memaccess.passes import eligibility


def functions():
    return [
        Matmul(72, 136, 200).func,
        Entry("softmax", 37, 1000, "float32").func,
        staged_loop().func,
        warp_exchange().func,
    ]


def test_threads_get_what_one_does():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cuda, functions() * 3)) == list(map(cuda, functions())) * 3


def test_another_process_gets_the_same():
    code = "from tests.analysis.test_cost import *; print(*map(cuda, functions()))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout == " ".join(map(cuda, functions())) + "\n"


def exchanges(count, between=""):
    return kernel(
        "\n".join(f"S[t] = acc[0] + A[b, t + {i}]\n{between}\nacc[0] += S[t ^ 1]" for i in range(count))
    )


@pytest.mark.parametrize("between", ["", SYNC])
@pytest.mark.parametrize("budget", [0, 3, 8])
def test_past_the_budget_barriers_are_the_blocks(between, budget, monkeypatch):
    func = exchanges(20, between)
    assert barriers(cuda(func, shuffles=False))[0] == 0
    monkeypatch.setattr(travel, "BUDGET", budget)
    assert "budget" in codes(func, "barrier", shuffles=False) and barriers(cuda(func, shuffles=False))[0] > 0
    assert_keeps_meaning(func, arguments(func), shuffles=False)


def unrolled(rows, order="i"):
    """Fills a tile row by row, and reads it in `order`, with no barrier of its own."""
    fill = f"for i in T.unroll({rows}):\n    S[i * 64 + t] = A[b, i * 8 + t]\n"
    read = f"for i in T.unroll({rows}):\n    acc[0] += S[({order}) * 64 + 63 - t]\n"
    return kernel(f"{fill}{read}B[b, t] = acc[0]", threads=64, shared=rows * 64, dtype="int16")


def test_an_unrolled_fill_does_not_spend_the_budget(monkeypatch):
    monkeypatch.setattr(travel, "BUDGET", 200)
    assert codes(func := unrolled(300), "barrier") == ["read-after-write"]
    assert barriers(cuda(func)) == (1, 0)


@pytest.mark.parametrize("order", ["i", "39 - i", "(i + 20) % 40"])
def test_a_hazard_is_found_among_many_accesses(order):
    assert_keeps_meaning(func := unrolled(40, order), arguments(func))


def unrolled_pipeline(rows):
    """Each thread reads a row of a tile that was filled column by column."""
    return kernel(
        f"for k in range(6):\n"
        f"    for i in T.unroll({rows}):\n        S[i * 64 + t] = A[b, k * 64 + i * 4 + t]\n"
        f"    for i in T.unroll({rows}):\n        acc[0] += S[t * {rows} + i]\n"
        f"B[b, t] = acc[0]",
        threads=64,
        shared=rows * 64,
    )


def test_an_unrolled_pipeline_does_not_spend_the_budget(monkeypatch):
    monkeypatch.setattr(travel, "BUDGET", 4000)
    func = unrolled_pipeline(32)
    assert codes(func, "pipeline") == ["pipelined"]
    assert barriers(cuda(func)) == (1, 0)
    assert_keeps_meaning(func, arguments(func))


@pytest.mark.parametrize("seed", range(12))
def test_asking_about_families_changes_no_barrier(seed, monkeypatch):
    func = unrolled(6, f"(i * {seed + 1} + {seed // 3}) % 6") if seed % 2 else exchanges(seed + 2, SYNC)
    monkeypatch.setattr(travel, "_MANY_PAIRS", 10**9)
    one_by_one = cuda(func, shuffles=False)
    monkeypatch.setattr(travel, "_MANY_PAIRS", 2)
    assert cuda(func, shuffles=False) == one_by_one


def test_a_kernel_with_too_many_buffers_keeps_stocks_form(monkeypatch):
    monkeypatch.setattr(eligibility, "_BUDGET", 10)
    func = exchanges(5)
    assert codes(func, "compile") == ["budget"] and "shfl" not in cuda(func)
    assert_keeps_meaning(func, arguments(func))
