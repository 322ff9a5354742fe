"""Where .nc may go, buffers that others write, and safe mode."""

import re
import textwrap

import numpy as np
import pytest
import tvm
from tvm import te

import tvm_memaccess as ma
from schedules import pipelined_matmul, split_k_reduce
from tests.support.compiled import TARGET, arguments, assert_keeps_meaning, codes, cuda, kernel, parse, ptx
from tvm_memaccess.build import toolchain

DEEP_EP = 'ma.Policy(nc="unsafe", l1="no_allocate", prefetch=256)'
NC = "ma.Policy(nc=True)"


def loads(func, **options):
    return re.findall(r"\bld\.\S*global\S*", ptx(func, **options))


@pytest.mark.parametrize(
    ("body", "keywords", "message"),
    [
        (
            f"B[b, t] = ma.load(B[b, 128 + t], {NC})",
            {},
            "load B through .nc: the kernel writes B.*stale value",
        ),
        (
            f"B[b, t] = ma.load(A[b, t], {NC})",
            {"noalias": False},
            "another argument may overlap A.*stale value",
        ),
        (f'T.call_extern("void", "f")\nB[b, t] = ma.load(A[b, t], {NC})', {}, "a call that may write A"),
        (
            f"ma.concurrent(A)\nB[b, t] = ma.load(A[b, t], {NC})",
            {},
            "A is declared as written concurrently.*stale line",
        ),
        (
            "ma.concurrent(A)\nB[b, t] = ma.load(A[b, t], ma.L2_ONLY)",
            {},
            r"a load with \.cg, which ptxas may hoist",
        ),
        ("ma.concurrent(A)\nma.copy_async(S[t], A[b, t])", {}, r"cp\.async is not coherent"),
    ],
)
def test_a_load_that_could_be_stale_is_refused(body, keywords, message):
    func = kernel(body, **keywords)
    with pytest.raises(ma.MemaccessError, match=message):
        cuda(func)


def test_the_loads_of_a_concurrent_buffer_are_coherent():
    func = kernel(f"""
        ma.concurrent(A, scope="sys")
        View = T.decl_buffer((8192,), "int32", data=A.data)
        acc[0] = A[b, t] + View[t + 1] + ma.load(A[b, t + 2], ma.KEEP) + ma.load(A[b, t + 3], ma.Policy(order="acquire"))
        B[b, t] = acc[0] + ma.load(A[b, t + 4], {DEEP_EP})
    """)
    assert loads(func) == [
        *["ld.relaxed.sys.global.b32"] * 2,
        "ld.relaxed.sys.global.L2::cache_hint.b32",
        "ld.acquire.sys.global.b32",
        "ld.global.nc.L1::no_allocate.L2::256B.b32",
    ]
    assert "__restrict__" not in cuda(func)
    assert cuda(parse(func.script())) == cuda(func)
    assert all(re.match(r"ld\.(relaxed|acquire)\.sys", load) for load in loads(func, hints=False))


def test_a_kernel_that_acquires_gets_nc_only_on_request():
    body = 'acc[0] = ma.load(B[b, 4000], ma.Policy(order="acquire"))\nB[b, t] = acc[0] + {}'
    for load in ("A[b, t]", "ma.load(A[b, t], ma.STREAM)"):
        assert ".nc" not in loads(kernel(body.format(load)))[1]
    assert loads(kernel(body.format(f"ma.load(A[b, t], {NC})")))[1] == "ld.global.nc.b32"


@pytest.mark.parametrize(
    ("first", "load", "stays"),
    [
        ("ma.concurrent(A)", "A[0, 0]", True),
        ("", "ma.load(A[0, 0], ma.COHERENT)", True),
        ("", "ma.load(A[0, 0], ma.L2_ONLY)", False),
    ],
)
def test_only_a_coherent_load_stays_in_a_spin_loop(first, load, stays):
    func = kernel(f"{first}\nwhile {load} == 0:\n    acc[0] += 1\nB[b, t] = acc[0]")
    sass = toolchain.to_sass(cuda(func), "sm_90")
    loops = re.findall(r"(?s)(?=(\.L_x_\d+):(.*?)BRA `\(\1\))", sass)
    assert any("LDG" in body for _, body in loops) == stays


AGGRESSIVE = f"""
ma.store(B[b, t], A[b, t] + ma.load(A[b, 128 + t], {DEEP_EP}), ma.Policy(l1="no_allocate"))
B[b, 128 + t] = ma.load(A[b, 256 + t], ma.STREAM) + ma.load(A[b, 384 + t], ma.Policy(cache="lu"))
"""


def test_one_switch_makes_every_instruction_safe(monkeypatch):
    func = kernel(AGGRESSIVE)
    assert re.search(r"\.nc|no_allocate|\.lu", ptx(func))
    assert not re.search(r"\.nc|no_allocate|\.lu", text := ptx(func, safe=True))
    assert "ld.relaxed.sys.global" in text
    assert "ld.global.cs.b32" in text
    assert codes(func, "hint", safe=True).count("safe-mode") == 3
    safe = cuda(func, safe=True)
    monkeypatch.setenv("TVM_MEMACCESS_SAFE", "1")
    assert cuda(func) == safe
    assert tvm.compile(func, TARGET, tir_pipeline="memaccess").mod.imports[0].inspect_source("cuda") == safe


def reread(policy):
    """Block 0 reads a word, which brings it into L1. Block 1 then changes it, and block 0 reads it again."""
    flag, first = 'ma.Policy(order="{}")'.format, 'ma.Policy(nc="unsafe")' if policy == DEEP_EP else policy
    return parse(f"""
@T.prim_func(s_tir=True)
def main(Data: T.Buffer((64,), "int32"), Flags: T.Buffer((64,), "int32"), Seen: T.Buffer((2,), "int32")):
    T.func_attr({{"tirx.noalias": True}})
    ma.concurrent(Data)
    for b in T.thread_binding(2, "blockIdx.x"):
        for t in T.thread_binding(1, "threadIdx.x"):
            tries = 0
            if b == 0:
                first = ma.load(Data[0], {first})
                ma.store(Flags[0], first + 1, {flag("relaxed")})
                while ma.load(Flags[32], {flag("relaxed")}) == 0 and tries < 9999999:
                    tries += 1
                Seen[0] = first
                Seen[1] = ma.load(Data[T.min(tries, 0)], {policy})
            else:
                while ma.load(Flags[0], {flag("relaxed")}) == 0 and tries < 9999999:
                    tries += 1
                ma.store(Data[0], 7, ma.COHERENT)
                ma.store(Flags[32], 1, {flag("release")})
""")


def test_the_simulator_sees_the_stale_read():
    args = [np.zeros(size, "int32") for size in (64, 64, 2)]
    with pytest.raises(ma.RaceError, match=r"a \.nc load may be stale"):
        ma.simulate(reread(DEEP_EP), TARGET, *args)
    ma.simulate(reread(DEEP_EP), TARGET, *args, options=ma.Options(safe=True))
    assert args[2].tolist() == [0, 7]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("policy", "safe", "second"), [(DEEP_EP, False, 0), (DEEP_EP, True, 7), ("ma.Policy()", False, 7)]
)
def test_only_the_unsafe_form_reads_stale_data(policy, safe, second):
    import cupy

    executable, seen = ma.compile(reread(policy), TARGET, options=ma.Options(safe=safe)), []
    for _ in range(100):
        executable(*(args := [cupy.zeros(size, "int32") for size in (64, 64, 2)]))
        seen.append(int(args[2][1]))
    assert second in seen
    assert second == 0 or set(seen) == {7}


def test_a_schedule_declares_it_by_name():
    sch = split_k_reduce.schedule()
    ma.concurrent(sch, "Partial")
    assert set(loads(sch.mod)) == {"ld.relaxed.gpu.global.v2.b64"}
    with pytest.raises(
        ma.MemaccessError, match="concurrent on C: block root has no load of a buffer of that name"
    ):
        ma.concurrent(sch, "C")


def test_a_concurrent_source_is_not_fetched_ahead():
    sch = pipelined_matmul.schedule()
    ma.cache_hint(sch, "B_shared", "B", ma.COHERENT)
    with pytest.raises(ma.MemaccessError, match=r"pipeline\(k_0, stages=3\): .*an ordered access"):
        cuda(sch.mod)


def test_two_views_of_one_buffer_are_not_read_through_nc():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "int32")):
    T.func_attr({"tirx.noalias": True})
    Rows = T.decl_buffer((2, 32), "int32", data=A.data)
    for t in T.thread_binding(64, "threadIdx.x"):
        A[t] = t
        A[t] = ma.load(Rows[t // 32, t % 32], ma.STREAM) + Rows[t // 32, t % 32]
""")
    ma.simulate(func, TARGET, a := np.zeros(64, "int32"))
    np.testing.assert_array_equal(a, np.arange(64) * 2)
    assert ".nc" not in ptx(func)


@pytest.mark.parametrize(
    ("body", "moves"),
    [
        ("if t < 32:\n    acc[0] += A[b, 7] * j", True),
        ("if t < 32:\n    B[b, t] += A[b, 4000] * j", True),
        ("if t < 32 + j:\n    acc[0] += A[b, 7] * j", False),
        ("if acc[0] < t:\n    acc[0] += A[b, 7] * j", False),
        ("if t < 32:\n    acc[0] += A[b, 7]\nelse:\n    acc[0] += j", False),
        ("if t < 64:\n    S[(t + j * 9) % 64] = A[b, 7] + t + j", False),  # A barrier stands beside the test.
    ],
)
def test_a_fixed_test_leaves_a_loop_that_rereads_an_address(body, moves):
    loop = f"for j in range(8):\n{textwrap.indent(body, '    ')}\n"
    func = kernel(f"S[t] = t\n{loop}B[b, t + 128] = acc[0] + S[127 - t]", noalias=False)
    assert bool(re.search(r"if \(.*threadIdx.*\n *for \(int j", cuda(func))) == moves
    a, n, _ = arguments(func)
    assert_keeps_meaning(func, [a, n, a])


@pytest.mark.parametrize(
    "request_",
    [
        lambda sch: ma.concurrent(sch, "X"),
        lambda sch: ma.cache_hint(sch, "Y", "X", ma.Policy(order="acquire")),
    ],
    ids=["concurrent", "ordered"],
)
def test_stock_tvm_refuses_a_schedule_that_orders_memory(request_):
    x = te.placeholder((64,), name="X")
    func = te.create_prim_func([x, te.compute((64,), lambda i: x[i] * 2, name="Y")])
    sch = tvm.s_tir.Schedule(func)
    sch.bind(*sch.get_loops("Y"), "threadIdx.x")
    ma.cache_hint(sch, "Y", "Y", ma.STREAM)
    tvm.compile(sch.mod, TARGET)  # It ignores a speed hint.
    request_(sch)
    replayed = tvm.s_tir.Schedule(func)
    tvm.s_tir.schedule.Trace.apply_json_to_schedule(sch.trace.as_json(), replayed)
    for mod in sch.mod, replayed.mod, parse(sch.mod.script()):
        with pytest.raises(RuntimeError, match='tir_pipeline="memaccess"'):
            tvm.compile(mod, TARGET)
        assert ".gpu.global" in cuda(mod)
