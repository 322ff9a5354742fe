import json
import re

import numpy as np
import pytest
import tvm
from tvm import te

import tvm_memaccess as ma
from tests.support.compiled import TARGET, arguments, codes, cuda, kernel, parse, ptx
from tvm_memaccess.core.arch import cuda_target


def copy(dtype="float32", lanes=1, policy="ma.STREAM", at=None, store_policy=None, **keywords):
    at = at or f"t * {lanes} + v"
    body = f"ma.store(B[b, {at}], ma.load(A[b, {at}], {policy}), {store_policy or policy})"
    return kernel(
        f"for v in T.{'vectorized' if lanes > 1 else 'serial'}({lanes}):\n    {body}", dtype=dtype, **keywords
    )


def accesses(text):
    return re.findall(r"\b(?:ld|st)\.global\S*", text)


WIDTHS = [
    ("int8", 1, "u8", 1), ("uint8", 4, "b32", 1), ("int8", 16, "v4.b32", 1), ("float16", 1, "b16", 1),
    ("bfloat16", 2, "b32", 1), ("float16", 8, "v4.b32", 1), ("float32", 1, "b32", 1), ("int32", 2, "v2.b32", 1),
    ("float32", 4, "v4.b32", 1), ("float32", 8, "v4.b32", 2), ("float64", 1, "v2.b32", 1), ("int64", 2, "v4.b32", 1),
]  # fmt: skip
LAYOUTS = {"unaligned": "t * 4 + v + 1", "strided": "t * 8 + v * 2"}


@pytest.mark.parametrize(("dtype", "lanes", "kind", "count"), WIDTHS)
def test_every_width(dtype, lanes, kind, count):
    assert (
        accesses(ptx(copy(dtype, lanes)))
        == [f"ld.global.cs.nc.{kind}"] * count + [f"st.global.cs.{kind}"] * count
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_vectors_that_cannot_move_whole_keep_their_hint(layout):
    text = ptx(copy("float16", 4, at=LAYOUTS[layout]))
    assert accesses(text) == ["ld.global.cs.nc.b16"] * 4 + ["st.global.cs.b16"] * 4


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("dtype", "lanes", "at"),
    [(*w[:2], None) for w in WIDTHS] + [("float16", 4, at) for at in LAYOUTS.values()],
)
def test_values(dtype, lanes, at):
    a, n, wanted = arguments(func := copy(dtype, lanes, "ma.KEEP", at, "ma.STREAM"))
    touched = [
        eval(at or "t * lanes + v", {"t": t, "v": v, "lanes": lanes})
        for t in range(128)
        for v in range(lanes)
    ]
    wanted[:, touched] = a[:, touched]
    ma.check(func, TARGET, a, n, np.zeros_like(a), reference=lambda *_: wanted, tolerance=0)


def test_no_nc_for_data_that_may_be_written():
    assert accesses(ptx(copy(noalias=False)))[0] == "ld.global.cs.b32"
    assert "__restrict__" not in cuda(copy(noalias=False))
    updated = kernel("ma.store(A[b, t], ma.load(A[b, t], ma.STREAM) + A[b, 128 + t], ma.STREAM)")
    assert not [access for access in accesses(ptx(updated)) if ".nc" in access]


def test_a_guarded_load_stays_under_its_guard():
    assert 'asm volatile("ld' in cuda(kernel("if t < n:\n    B[b, t] = ma.load(A[b, t], ma.STREAM)"))
    assert 'asm("ld' in cuda(kernel("B[b, t] = ma.load(A[b, t], ma.STREAM)"))


def test_a_hint_that_the_target_lacks_falls_back_or_raises():
    func = copy(policy="ma.KEEP")
    assert "L2::" not in ptx(func, "sm_75")
    assert codes(func, "hint", "sm_75") == ["architecture"] * 2
    with pytest.raises(ma.MemaccessError, match=r"load of A: sm_75 has only.*strict=False"):
        cuda(func, "sm_75", strict=True)


def test_the_switch():
    assert ".cs" not in ptx(copy(), hints=False)
    assert codes(copy(), "hint", hints=False) == ["switched-off"] * 2


def test_hints_are_plain_accesses_on_a_cpu():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((8,), "int32"), B: T.Buffer((8,), "int32")):
    for i in range(8):
        ma.store(B[i], ma.load(A[i], ma.KEEP) + 1, ma.STREAM)
""")
    a, b = tvm.runtime.tensor(np.arange(8, dtype="int32")), tvm.runtime.empty((8,), "int32")
    ma.compile(func, "llvm")(a, b)
    np.testing.assert_array_equal(b.numpy(), np.arange(1, 9))
    assert [d.code for d in ma.explain(func, "llvm").decisions] == ["architecture"] * 2


def test_the_default_pipeline_names_the_missing_argument():
    with pytest.raises(Exception, match='tir_pipeline="memaccess"'):
        tvm.compile(copy(), TARGET)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("B[b, t] = ma.load(S[t], ma.STREAM)", "load of S: it is in shared memory"),
        ("B[b, t] = ma.load(A[b, t] + 1, ma.STREAM)", "one element of a buffer"),
        ('B[b, t] = ma.load(A[b, t], "cs")', "load of A: 'cs' is not a policy"),
        ('ma.store(B[b, t], 1, ma.Policy(cache="ca"))', "store of B: PTX has no cache='ca' on a store"),
        ("ma.store(B[b, t], T.float32(1), ma.STREAM)", "Cannot store float32 to B"),
        ('B[b, t] = T.memaccess.loaded(A[b, t], "v1:cache=cs;exit")', "Cannot read the cache policy"),
    ],
)
def test_script_errors(statement, message, capfd):
    with pytest.raises(Exception) as error:
        kernel(statement)
    assert message in str(error.value) + capfd.readouterr().err


def test_scripts_survive_printing_and_saving():
    func = copy(lanes=4, policy='ma.Policy(l1="no_allocate", prefetch=256)', store_policy="ma.KEEP")
    assert "T.memaccess.loaded(A[b, " in func.script()
    assert '"v1:l1=no_allocate,prefetch=256")' in func.script()
    assert cuda(parse(func.script())) == cuda(tvm.ir.load_json(tvm.ir.save_json(func))) == cuda(func)


def two_readers():
    a = te.placeholder((8, 128), name="A")
    k = te.reduce_axis((0, 128), "k")
    total = te.compute((8,), lambda i: te.sum(a[i, k], k), name="Total")
    double = te.compute((8, 128), lambda i, j: a[i, j] * 2, name="Double")
    return tvm.s_tir.Schedule(te.create_prim_func([a, total, double]))


def bind(sch, *names):
    for name in names:
        block, thread = sch.get_loops(sch.get_sblock(name))
        sch.bind(block, "blockIdx.x")
        sch.bind(thread, "threadIdx.x")
    return sch.mod


def test_a_hint_stays_with_its_block_through_a_cross_thread_reduction():
    sch = two_readers()
    ma.cache_hint(sch, "Total", "A", ma.L2_ONLY)
    ma.cache_hint(sch, sch.get_sblock("Total"), "Total", ma.STREAM, direction="store")
    found = sorted(accesses(ptx(bind(sch, "Total", "Double"))))
    assert [access for access in found if ".c" in access] == ["ld.global.cg.nc.b32", "st.global.cs.b32"]
    assert len(found) == 4


def one_reader():
    a = te.placeholder((8, 128), name="A")
    half = te.compute((8, 128), lambda i, j: a[i, j] * 0.5, name="Half")
    return tvm.s_tir.Schedule(
        te.create_prim_func([a, te.compute((8, 128), lambda i, j: half[i, j] + 1, name="B")])
    )


def test_a_hint_follows_the_access_and_replays_from_json():
    sch = one_reader()
    ma.cache_hint(sch, "Half", "A", ma.L2_ONLY)
    ma.cache_hint(sch, "Half", "A", ma.STREAM)  # The later one wins.
    sch.compute_inline(sch.get_sblock("Half"))
    staged = sch.cache_read(sch.get_sblock("B"), 0, "local")
    sch.compute_at(staged, sch.get_loops(sch.get_sblock("B"))[-1])
    assert accesses(ptx(bind(sch, "B")))[0] == "ld.global.cs.nc.b32"
    replayed = one_reader()
    tvm.s_tir.schedule.Trace.apply_json_to_schedule(
        json.loads(json.dumps(sch.trace.as_json(), default=int)), replayed
    )
    assert cuda(replayed.mod) == cuda(parse(sch.mod.script())) == cuda(sch.mod)


@pytest.mark.parametrize("rules", [False, True])
def test_a_hint_survives_the_default_schedules(rules):
    sch = one_reader()
    ma.cache_hint(sch, "Half", "A", ma.STREAM)
    assert "ld.global.cs.nc.b32" in ptx(sch.mod, rules=rules)


def test_a_hint_whose_subject_is_gone_raises():
    sch = one_reader()
    ma.cache_hint(sch, "B", "Half", ma.STREAM)
    sch.compute_inline(sch.get_sblock("Half"))
    with pytest.raises(ma.MemaccessError, match="cache_hint on Half: the function no longer has a load"):
        tvm.compile(bind(sch, "B"), cuda_target("sm_90"), tir_pipeline="memaccess")


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        (
            ("Total", "X", ma.STREAM),
            {},
            r"block Total has no load or store.*It loads \['A'\] and stores \['Total'\]",
        ),
        (("Total", "A", ma.STREAM), {"direction": "store"}, "block Total has no store"),
        (("Total", "A", ma.STREAM), {"direction": "read"}, 'must be "load" or "store"'),
        (("Nowhere", "A", ma.STREAM), {}, "exactly one block must be named 'Nowhere'"),
        (("Total", "Total", ma.Policy(prefetch=64)), {}, "store of Total: PTX has no prefetch"),
    ],
)
def test_a_bad_request_leaves_the_schedule_alone(args, keywords, message):
    sch = two_readers()
    before = sch.mod.script()
    with pytest.raises(ma.MemaccessError, match=message):
        ma.cache_hint(sch, *args, **keywords)
    assert (sch.mod.script(), len(sch.trace.insts)) == (before, 0)
