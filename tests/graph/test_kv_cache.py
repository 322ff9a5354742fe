"""Our bodies for the attention kernels of Relax's paged KV cache, beside TVM's own."""

import numpy as np
import pytest
from tvm import tirx
from tvm.relax.frontend.nn.llm import kv_cache
from tvm.relax.frontend.nn.llm.position_embedding import llama_rope_with_position_map

import tvm_memaccess as ma
from benchmarks.workloads.attention import Attention
from tests.support.compiled import scheduled
from tests.support.hopper import HOPPER, TWO_SMS, assert_close, draws
from tvm_memaccess.build import driver
from tvm_memaccess.build.kernel import Goal
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.core.decisions import SCHEDULE
from tvm_memaccess.ir.build import mapped
from tvm_memaccess.runtime import gpu
from tvm_memaccess.runtime.program import Program
from tvm_memaccess.runtime.simulate import final_form
from tvm_memaccess.simulator.arguments import Arguments
from tvm_memaccess.simulator.function import Simulator


def results(func, target, args, **options):
    """The output and the logarithms of the sums."""
    args, options = (
        {n: x.copy() if hasattr(x, "copy") else x for n, x in args.items()},
        ma.Options(device=TWO_SMS, **options),
    )
    if gpu.why_no_gpu():
        ma.simulate(func, target, *args.values(), options=options)
    else:
        Program(func, driver.compile_for(func, target, options, gpu.instead_of(target))).through_host(
            *args.values()
        )
    return args["output"], args["lse"]


CASES = [
    ("decode", (70, 0, 16), "sm_90a", 0),
    ("decode", (300,), "sm_90a", 0),
    ("decode", (35, 3, 20, 1, 48), "sm_80", 1),
    ("prefill", (50, 0, 7), "sm_90a", 0),
    ("prefill", (21, 3), "sm_80", 1),
    ("ragged prefill", (3, 0, 70), "sm_90a", 0),
    ("ragged prefill", (19, 5), "sm_80", 0),
]


@pytest.mark.anywhere
@pytest.mark.parametrize(("kind", "lengths", "arch", "rotary"), CASES)
def test_they_give_what_tvms_kernels_give(kind, lengths, arch, rotary):
    work, target = Attention(kind, lengths, kv_heads=2, heads=6, width=32), cuda_target(arch)
    func, args = work.func(target), work.arguments(np, rotary)
    if "pages" in args:  # What lies past a sequence's end may be anything. The last sequence forks the first.
        for number, length in enumerate(lengths):
            args["pages"][
                args["page_numbers"][args["page_starts"][number + 1] - 1], :, :, length % 16 or 16 :
            ] = np.nan
        if lengths[-1] >= 16:
            args["page_numbers"][args["page_starts"][-2]] = args["page_numbers"][0]
    assert SCHEDULE in scheduled(func, target, None)["main"].attrs
    output, sums = results(func, target, args)
    assert_close(output, work.reference(np, args).astype("f8"))
    if kind == "decode" or not gpu.why_no_gpu():  # TVM's prefill takes minutes in the simulator.
        wanted, wanted_sums = results(func, target, args, rules=False)
        assert_close(output, wanted.astype("f8"))
        np.testing.assert_allclose(sums, wanted_sums, 1e-3, 1e-2)


def test_a_kernel_is_known_by_its_structure():
    sizes = 2, 4, 32, "float16"
    renamed = kv_cache._attention_decode(*sizes, False, {}, HOPPER).with_attr("global_symbol", "anything")
    assert SCHEDULE in scheduled(renamed, HOPPER, None)["anything"].attrs
    changed = mapped(
        renamed, (tirx.FloatImm, lambda x: tirx.const(-6e4, "float32") if x.value == -5e4 else x)
    )
    assert SCHEDULE not in scheduled(changed, HOPPER, None)["anything"].attrs


@pytest.mark.anywhere
@pytest.mark.parametrize("rotary", [0, 1])
def test_another_rotation_keeps_its_own_kernel(rotary):
    func = kv_cache._attention_decode(2, 4, 32, "float16", False, {"rope_type": "gptj"}, HOPPER).with_attr(
        "global_symbol", "main"
    )
    args = Attention("decode", (20,), kv_heads=2, heads=4, width=32).arguments(np, rotary)
    assert SCHEDULE in scheduled(func, HOPPER, None)["main"].attrs
    assert_close(results(func, HOPPER, args)[0], results(func, HOPPER, args, rules=False)[0].astype("f8"))


@pytest.mark.anywhere
@pytest.mark.parametrize("tokens", [2, 19])
def test_many_tokens_share_their_angles_among_heads(tokens):
    func = llama_rope_with_position_map(1e4, 1, 32, 12, 2, "float16", {}, 16).with_attr(
        "global_symbol", "main"
    )
    (qkv,), positions = draws("float16", (tokens, 16, 32)), np.arange(tokens, dtype="int32") * 4099
    outputs = [np.zeros((tokens, heads, 32), "float16") for heads in (12, 2, 2)]
    args, options = (qkv, positions, *outputs, 1), ma.Options(device=TWO_SMS)
    assert "costly" in driver.cuda_source(ma.compile(func, HOPPER, options=options))
    if gpu.why_no_gpu():
        ma.simulate(func, HOPPER, *args, options=options)
    else:
        Program(func, driver.compile_for(func, HOPPER, options, gpu.instead_of(HOPPER))).through_host(*args)
    angles, wanted = positions[:, None, None] / 1e4 ** (np.arange(16) % 8 / 8), qkv.astype("f8")
    x = wanted[:, :14, :16]
    x[:] = x * np.cos(angles) + np.concatenate([-x[..., 8:], x[..., :8]], 2) * np.sin(angles)
    np.testing.assert_allclose(np.concatenate(outputs, 1), wanted, 0, 3e-2)


def test_tvms_ragged_kernel_compiles_with_a_computed_size_in_a_vectors_index():
    func = Attention("ragged prefill", (1,), kv_heads=2, heads=6, width=32).func(HOPPER)
    assert "cp.async" in driver.cuda_source(ma.compile(func, HOPPER, options=ma.Options(rules=False)))


def test_a_short_decode_is_one_launch_of_clusters():
    func = Attention("decode", (1,), width=64).func(HOPPER)
    final = final_form(driver.build(func, Goal(HOPPER, is_simulated=True), ma.Options())[1])

    def launches(*lengths):
        args = Attention("decode", lengths, width=64).arguments(np).values()
        return [
            job.cluster for job in Simulator(final, [0]).jobs("main", Arguments(final["main"], list(args)))
        ]

    assert (launches(1000), launches(*[300] * 16), launches(40_000)) == ([8], [2], [1, 1])
