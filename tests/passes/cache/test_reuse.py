"""Automatic cache hints: a stream is marked where that protects something, and nowhere else."""

import re

import numpy as np
import pytest
from tvm import te

import tvm_memaccess as ma
from benchmarks.workloads import dlight_kernels
from benchmarks.workloads.sweep import Entry
from schedules import lookup_table
from tests.support.compiled import TARGET, cuda, parse, ptx
from tvm_memaccess.core.arch import cuda_target

MB, LONG = 1 << 18, 1 << 26  # in float32
SMALL_CACHE = ma.Options(device=ma.Device(sm_count=1, l2_bytes=256 << 10, shared_bytes_per_sm=1 << 17))


def marked(mod, arch="sm_90", **options):
    decisions = ma.explain(mod, cuda_target(arch), options=ma.Options(**options)).decisions
    return {d.subject for d in decisions if d.code in ("protects-reuse", "bypasses-l1")}


def product(index, entries=16 * MB, length=LONG):
    x, table = te.placeholder((length,), name="X"), te.placeholder((entries,), name="Table")
    at = te.placeholder((length,), "int32", name="At")
    return te.create_prim_func(
        [x, table, at, te.compute((length,), lambda i: x[i] * table[index(i, at)], name="Y")]
    )


def test_the_stream_is_marked_and_the_table_is_not():
    found = re.findall(r"(?:ld|st)\.global\S*", ptx(lookup_table.schedule(LONG, 16 * MB).mod))
    assert sorted(word.rpartition(".")[0] for word in found) == [
        "ld.global.cs.nc.v4",
        "ld.global.nc.v4",
        "st.global.cs.v4",
    ]


@pytest.mark.parametrize(
    ("megabytes", "protected"), [(1, False), (4, False), (8, True), (24, True), (32, False)]
)
def test_the_table_must_fit_and_be_in_danger(megabytes, protected):
    assert marked(lookup_table.schedule(LONG, megabytes * MB).mod) == ({"In", "Out"} if protected else set())


def test_it_follows_the_device():
    mod = lookup_table.schedule(LONG, 2 * MB).mod
    assert (marked(mod, "sm_86"), marked(mod, "sm_90")) == ({"In", "Out"}, set())


def test_other_forms_of_reuse():
    assert marked(product(lambda i, _: i % (16 * MB), length=te.var("n", "int64"))) == {"X", "Y"}
    assert marked(product(lambda i, at: at[i])) == {"X", "At", "Y"}
    assert marked(Entry("bias", 64, 8 << 20, "float16").func) == {"In0", "T_add"}


@pytest.mark.parametrize(("kilobytes", "protected"), [(64, False), (192, True), (512, False)])
def test_a_table_that_is_read_at_random_and_nearly_fills_l1(kilobytes, protected):
    assert bool(marked(product(lambda i, at: at[i], kilobytes << 8))) == protected


def test_reuse_that_follows_at_once_needs_no_protection():
    assert marked(product(lambda i, _: i // 16)) == set()
    assert marked(product(lambda i, _: i % (16 * MB), length=16 * MB)) == set()


@pytest.mark.parametrize("work", dlight_kernels.full_size()[:8], ids=lambda work: work.name)
def test_pure_streams_are_left_alone(work):
    assert marked(work.func) == set()


def test_reuse_within_one_wave_of_blocks():
    func = parse("""
@T.prim_func(s_tir=True)
def main(X: T.Buffer((2048, 128, 256), "float32"), W: T.Buffer((128, 128, 256), "float32"), Y: T.Buffer((128, 256), "float32")):
    T.func_attr({"tirx.noalias": True})
    for b in T.thread_binding(128, "blockIdx.x"):
        for t in T.thread_binding(256, "threadIdx.x"):
            S = T.alloc_buffer((256,), "float32", scope="shared")
            total = T.float32(0)
            for k in range(2048):
                S[t] = X[k, b, t]
                total += S[255 - t] * W[k % 128, b, t]
            Y[b, t] = total
""")
    assert marked(func) == {"X", "Y"}
    assert "cp.async.cg.shared.global.L2::cache_hint" in ptx(func)


def test_a_request_beats_the_choice():
    sch = lookup_table.schedule(LONG, 16 * MB)
    ma.cache_hint(sch, "Out", "In", ma.L2_ONLY)
    assert marked(sch.mod) == {"Out"}
    assert "ld.global.cg" in ptx(sch.mod)
    assert "ma_" not in cuda(lookup_table.schedule(LONG, 16 * MB).mod, hints=False)


def test_a_large_hot_table_bypasses_l1_on_a100_alone():
    mod = lookup_table.schedule(LONG, 28 * MB).mod
    assert (marked(mod, "sm_80"), marked(mod, "sm_90")) == ({"Lut"}, set())
    assert "ld.global.cg" in ptx(mod, "sm_80")


@pytest.mark.anywhere
@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
def test_values(dtype):
    entry = Entry("bias", 10, 98304 // np.dtype(dtype).itemsize, dtype)
    assert marked(entry.func, device=SMALL_CACHE.device)
    ma.check(entry.func, TARGET, *entry.inputs(np), reference=np.add, options=SMALL_CACHE)
