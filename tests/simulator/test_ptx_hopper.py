"""mbarriers, bulk copies, tensor copies and wgmma, as an author writes them with `T.ptx`."""

import numpy as np
import pytest

import tvm_memaccess as ma
from tests.support.compiled import TARGET, parse
from tvm_memaccess.core.arch import cuda_target

pytestmark = pytest.mark.filterwarnings("ignore:.*only the barriers that you wrote")

HOPPER = cuda_target("sm_90a")
RING = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((2, 6, 64), "int32"), B: T.Buffer((2, 64), "int32")):
    for b in T.thread_binding(2, "blockIdx.x"):
        for t in T.thread_binding(96, "threadIdx.x"):
            S = T.alloc_buffer((192,), "int32", scope="shared", align=128)
            Bars = T.alloc_buffer((4,), "uint64", scope="shared")
            done = T.uint32(0)
            if t == 0:
                for i in T.unroll(2):
                    T.ptx["mbarrier.init.shared.b64"](T.address_of(Bars[i]), 1)
                    T.ptx["mbarrier.init.shared.b64"](T.address_of(Bars[2 + i]), 2)
                T.ptx["fence.mbarrier_init.release.cluster"]()
            T.tvm_storage_sync("shared")
            if t >= 64:
                if T.cuda.elect_sync() != 0:
                    for k in range(6):
                        T.cuda.mbarrier_wait(T.address_of(Bars[2 + k % 2]), k // 2 % 2 ^ 1)
                        T.ptx["fence.proxy.async"]()
                        T.ptx["mbarrier.arrive.expect_tx.shared.b64"](T.address_of(Bars[k % 2]), 256)
                        T.ptx["cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"](
                            T.address_of(S[k % 2 * 64]), T.address_of(A[b, k, 0]), 256, T.address_of(Bars[k % 2])
                        )
            else:
                total = 0
                for k in range(6):
                    done = T.uint32(0)
                    while done == 0:
                        T.ptx["mbarrier.try_wait.parity.shared.b64"](done, T.address_of(Bars[k % 2]), T.Cast("uint32", k // 2 % 2))
                    total = total * 3 + S[k % 2 * 64 + 63 - t]
                    T.cuda.warp_sync()
                    T.ptx["mbarrier.arrive.shared.b64"](T.address_of(Bars[2 + k % 2]), pred=t % 32 == 0)
                S[128 + t] = total
                T.ptx["fence.proxy.async.shared::cta"]()
            T.tvm_storage_sync("shared")
            if t == 0:
                T.ptx["cp.async.bulk.global.shared::cta.bulk_group"](T.address_of(B[b, 0]), T.address_of(S[128]), 256)
                T.ptx["cp.async.bulk.commit_group"]()
                T.ptx["cp.async.bulk.wait_group.read"](0)
"""
TILES = np.random.default_rng(0).integers(100, size=(2, 6, 64), dtype="int32")


@pytest.mark.anywhere
def test_a_ring_of_bulk_copies():
    wanted = (3 ** np.arange(6)[::-1] @ TILES)[:, ::-1].astype("int32")
    ma.check(parse(RING), TARGET, TILES, reference=lambda _: wanted)


@pytest.mark.parametrize(
    ("right", "wrong", "kind", "words"),
    [
        ("T.cuda.warp_sync()", "pass", "race", "a race on shared memory"),
        ("while done == 0", "while done == 1", "race", "a race on shared memory"),
        ("Bars[k % 2]), 256)", "Bars[k % 2]), 272)", "deadlock", "16 bytes fewer than it expects"),
        ('T.ptx["fence.proxy.async.shared::cta"]()', "pass", "race", "not ordered after an ordinary store"),
        ('T.ptx["cp.async.bulk.wait_group.read"](0)', "pass", "in-flight", "may end while a copy from it"),
        ('wait_group.read"](0)', 'wait_group.read"](0); B[b, 0] = 0', "in-flight", "still in flight is overwritten"),
    ],
)  # fmt: skip
def test_a_broken_ring_is_caught(right, wrong, kind, words):
    with pytest.raises(ma.SimulationError, match=words) as caught:
        ma.simulate(parse(RING.replace(right, wrong)), TARGET, TILES)
    assert caught.value.kind == kind


@pytest.mark.anywhere
def test_an_arrival_releases_a_threads_own_stores_and_copies():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "int32"), B: T.Buffer((64,), "int32")):
    for t in T.thread_binding(64, "threadIdx.x"):
        S = T.alloc_buffer((128,), "int32", scope="shared")
        Bar = T.alloc_buffer((1,), "uint64", scope="shared")
        state = T.uint64(0)
        done = T.uint32(0)
        T.ptx["mbarrier.init.shared.b64"](T.address_of(Bar[0]), 64, pred=t == 0)
        T.tvm_storage_sync("shared")
        T.ptx["cp.async.ca.shared.global"](T.address_of(S[t]), T.address_of(A[t]), 4)
        T.ptx["cp.async.mbarrier.arrive.shared.b64"](T.address_of(Bar[0]))
        T.ptx["st.shared.b32"](T.address_of(S[64 + t]), t)
        if t < 40:
            T.ptx["mbarrier.arrive.shared.b64"](state, T.address_of(Bar[0]))
        else:
            T.ptx["mbarrier.arrive.shared.b64"](state, T.address_of(Bar[0]), 1)
        while done == 0:
            T.ptx["mbarrier.test_wait.shared.b64"](done, T.address_of(Bar[0]), state)
        B[t] = S[63 - t] + S[127 - t]
""")
    a = TILES[0, 0]
    ma.check(func, TARGET, a, reference=lambda _: (a + np.arange(64, dtype="int32"))[::-1].copy())


@pytest.mark.anywhere
def test_a_copy_is_multicast_to_a_cluster():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "int32"), B: T.Buffer((2, 64), "int32")):
    b = T.launch_thread("blockIdx.x", 2)
    rank = T.launch_thread("clusterCtaIdx.x", 2)
    t = T.launch_thread("threadIdx.x", 64)
    S = T.alloc_buffer((64,), "int32", scope="shared", align=128)
    Bar = T.alloc_buffer((1,), "uint64", scope="shared")
    if t == 0:
        T.ptx["mbarrier.init.shared.b64"](T.address_of(Bar[0]), 1)
        T.ptx["fence.mbarrier_init.release.cluster"]()
        T.ptx["mbarrier.arrive.expect_tx.shared.b64"](T.address_of(Bar[0]), 256)
    T.ptx["barrier.cluster.arrive"]()
    T.ptx["barrier.cluster.wait"]()
    if t == 0 and rank == 1:
        T.ptx["cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"](
            T.address_of(S[0]), T.address_of(A[0]), 256, T.address_of(Bar[0]), 3
        )
    T.cuda.mbarrier_wait(T.address_of(Bar[0]), 0)
    B[b, t] = S[63 - t]
    T.cuda.cluster_sync()
""")
    a = TILES[0, 0]
    ma.check(func, TARGET, a, reference=lambda _: np.tile(a[::-1], (2, 1)))


@pytest.mark.anywhere
def test_wgmma_takes_a_from_registers_and_accumulates_halves():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64, 8), "uint32"), B: T.Buffer((8, 8), "uint32"), C: T.Buffer((64, 4), "uint32")):
    for t in T.thread_binding(128, "threadIdx.x"):
        S = T.alloc_buffer((64,), "uint32", scope="shared", align=128)
        a = T.alloc_buffer((4,), "uint32", scope="local")
        row = T.meta_var(t // 32 * 16 + t % 32 // 4)
        upper = T.uint32(0x3C003C00)
        lower = T.uint32(0x3C003C00)
        for i in T.unroll(4):
            a[i] = A[row + i % 2 * 8, t % 4 + i // 2 * 4]
        if t < 64:
            S[t] = B[t % 32 // 4, t // 32 * 4 + t % 4]
        T.ptx["fence.proxy.async"]()
        T.tvm_storage_sync("shared")
        start = T.Cast("uint64", T.cuda.cvta_generic_to_shared(T.address_of(S[0])) >> 4)
        T.ptx["wgmma.fence.sync.aligned"]()
        T.ptx["wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16"](
            upper, lower, a[0], a[1], a[2], a[3], start | T.uint64(128 // 16 << 16), True, 1, -1, 0
        )
        T.ptx["wgmma.commit_group.sync.aligned"]()
        T.ptx["wgmma.wait_group.sync.aligned"](0)
        C[row, t % 4] = upper
        C[row + 8, t % 4] = lower
""")
    a, b = (np.random.default_rng(n).integers(1, 5, (n, 16)).astype("float16") for n in (64, 8))
    ma.check(func, HOPPER, a.view("u4"), b.view("u4"), reference=lambda *_: (1 - a @ b.T).view("u4"))


def product(dtype, form, swizzle, transposed=False):
    """C = A @ B.T for 128 bytes of K. The operands come by tensor copies, and C leaves by one that is clipped.

    If they are `transposed`, A and B are given with K as their first axis.
    """
    size = np.dtype(dtype).itemsize
    line = 16 << swizzle
    columns, panel = line // size, 64 * line
    if transposed:
        leading, stride = (panel, 8 * line) if swizzle else (8 * line, panel)
        start = f"k * {16 * line}"
    else:
        leading, stride = panel, 8 * line
        start = f"k * 32 // {line} * {panel} + k * 32 % {line}"
    total = "int32" if "s32" in form else "float32"
    register = "uint32" if "s32" in form else "float32"
    flags = {"f16": f", -1, -1, {transposed:d}, {transposed:d}", "s8": ""}.get(form.split(".")[-1], ", 1, 1")
    encode = f'T.call_packed("runtime.cuTensorMapEncodeTiled", {{0}}_map, "{dtype}", 2, {{0}}.data, {128 // size}, 64, 128, {columns}, 64, 1, 1, 0, {swizzle}, 0, 0)'
    load = 'T.ptx["cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"]'
    return f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64, {128 // size}), "{dtype}"), B: T.Buffer((64, {128 // size}), "{dtype}"), C: T.Buffer((60, 64), "{total}")):
    A_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
    B_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
    C_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
    {encode.format("A")}
    {encode.format("B")}
    T.call_packed("runtime.cuTensorMapEncodeTiled", C_map, "{total}", 2, C.data, 64, 60, 256, 64, 64, 1, 1, 0, 0, 0, 0)
    for t in T.thread_binding(128, "threadIdx.x"):
        S = T.alloc_buffer((8192,), "{register}", scope="shared", align=1024)
        Bar = T.alloc_buffer((1,), "uint64", scope="shared")
        d = T.alloc_buffer((32,), "{register}", scope="local")
        descriptors = T.alloc_buffer((2,), "uint64", scope="local")
        T.ptx["mbarrier.init.shared.b64"](T.address_of(Bar[0]), 1, pred=t == 0)
        T.ptx["fence.proxy.async"]()
        T.tvm_storage_sync("shared")
        if t == 0:
            T.ptx["mbarrier.arrive.expect_tx.shared.b64"](T.address_of(Bar[0]), 16384)
            for i in range({128 // line}):
                {load}(T.address_of(S[i * {panel // 4}]), T.address_of(A_map), i * {columns}, 0, T.address_of(Bar[0]))
                {load}(T.address_of(S[2048 + i * {panel // 4}]), T.address_of(B_map), i * {columns}, 0, T.address_of(Bar[0]))
        T.cuda.mbarrier_wait(T.address_of(Bar[0]), 0)
        T.ptx["wgmma.fence.sync.aligned"]()
        for k in T.unroll(4):
            T.cuda.wgmma.encode_matrix_descriptor(T.address_of(descriptors[0]), T.address_of(S[({start}) // 4]), {leading // 16}, {stride // 16}, {swizzle})
            descriptors[1] = descriptors[0] + T.uint64(8192 // 16)
            T.ptx["wgmma.mma_async.sync.aligned.m64n64k{32 // size}.{form}"]({", ".join(f"d[{i}]" for i in range(32))}, descriptors[0], descriptors[1], k > 0{flags})
        T.ptx["wgmma.commit_group.sync.aligned"]()
        T.ptx["wgmma.wait_group.sync.aligned"](0)
        for i in T.unroll(32):
            S[4096 + (t // 32 * 16 + t % 32 // 4 + i // 2 % 2 * 8) * 64 + i // 4 * 8 + t % 4 * 2 + i % 2] = d[i]
        T.ptx["fence.proxy.async"]()
        T.tvm_storage_sync("shared")
        if t == 0:
            T.ptx["cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"](T.address_of(C_map), 0, 0, T.address_of(S[4096]))
            T.ptx["cp.async.bulk.commit_group"]()
            T.ptx["cp.async.bulk.wait_group"](0)
"""


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("dtype", "form", "swizzle", "transposed"),
    [
        ("float16", "f32.f16.f16", 3, False),
        ("float16", "f32.f16.f16", 2, True),
        ("float16", "f32.f16.f16", 0, True),
        ("float32", "f32.tf32.tf32", 1, False),
        ("int8", "s32.s8.s8", 0, False),
    ],
)
def test_wgmma_on_tensor_copies(dtype, form, swizzle, transposed):
    a, b = np.random.default_rng(0).integers(-7, 8, (2, 64, 128 // np.dtype(dtype).itemsize))
    wanted = (a.T @ b if transposed else a @ b.T)[:60]
    func = parse(product(dtype, form, swizzle, transposed))
    ma.check(func, HOPPER, a.astype(dtype), b.astype(dtype), reference=lambda *_: wanted, tolerance=0)


def test_an_accumulator_is_not_read_before_its_wait():
    func = parse(product("float16", "f32.f16.f16", 3).replace('wait_group.sync.aligned"](0)', 'wait_group.sync.aligned"](1)'))  # fmt: skip
    with pytest.raises(ma.RaceError, match="a register of a wgmma in flight is read"):
        ma.simulate(func, HOPPER, *np.ones((2, 64, 64), "float16"))
