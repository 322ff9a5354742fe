"""Threads are widened, and each thread's accesses are joined, issued ahead and kept."""

import re

import pytest

from .support import applied, assert_keeps_meaning, grid, ptx, refusal


def widths(func, operation, **options):
    """The bytes that each global load or store in the PTX moves."""
    found = re.findall(rf"\b{operation}\.global\S*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx(func, **options))
    return {int(lanes or 1) * int(bits) // 8 for lanes, bits in found}


@pytest.mark.parametrize("dtype", ["float16", "int8", "float64"])
def test_independent_threads_move_16_bytes(dtype):
    func = grid("B[i] = A[i] + A[i]", threads=256, dtype=dtype)
    assert widths(func, "ld") == widths(func, "st") == {16}
    assert max(widths(func, "st", remap=False)) < 16
    assert_keeps_meaning(func)


def test_strided_threads_become_adjacent():
    func = grid("for j in range(8):\n    B[i * 8 + j] = A[i * 8 + j] * T.float32(2)")
    assert {"widened", "joined"} <= applied(func)
    assert_keeps_meaning(func)


def test_a_symbolic_end_is_tested_at_run_time():
    func = grid("if i < n:\n    B[i] = A[i]", threads=256)
    assert widths(func, "st") == {4, 16}
    for n in (0, 1, 4, 1023, 4096):
        assert_keeps_meaning(func, n)


@pytest.mark.parametrize(("end", "stores"), [(1000, {16}), (1001, {4, 16})])
def test_only_an_end_inside_a_vector_needs_narrow_stores(end, stores):
    func = grid(f"if i < {end}:\n    B[i] = A[i]", blocks=4, threads=256)
    assert widths(func, "st") == stores
    assert_keeps_meaning(func)


def test_a_sum_in_global_memory_is_stored_once_a_batch():
    func = grid("for j in range(n):\n    B[i] = B[i] + A[i * n + j]", blocks=1)
    assert ptx(func).count("st.global") < ptx(func).count("ld.global") - 4
    for n in (3, 8, 21):
        assert_keeps_meaning(func, n)


@pytest.mark.parametrize(
    ("body", "settings", "code"),
    [
        ("B[i + n] = A[i]", {}, "unaligned"),
        ("B[i] = A[i]", {"align": 4}, "unaligned"),
        ("B[i] = A[i]", {"noalias": False}, "may-alias"),
        ("B[i] = ma.load(A[i], ma.STREAM, width=4)", {}, "hinted"),
        ("B[i] = ma.load(A[i], ma.Policy(cache='cv'))", {}, "hinted"),
        ("B[i] = ma.shuffle(A[i], 0)", {}, "cooperates"),
        ("B[i] = B[i ^ 1]", {}, "communicates"),
    ],
)
def test_threads_that_stay_as_they_are(body, settings, code):
    assert refusal(grid(body, threads=256, **settings), "threads") == code


def test_hinted_accesses_are_widened_and_keep_their_hints():
    func = grid("ma.store(B[i], ma.load(A[i], ma.L2_ONLY) + A[i + 4096], ma.STREAM)", threads=256)
    found = set(re.findall(r"\b(?:ld|st)\.global\S*", ptx(func)))
    assert found == {"ld.global.cg.nc.v4.b32", "ld.global.v4.f32", "st.global.cs.v4.b32"}
    assert_keeps_meaning(func)


def test_a_misaligned_operand_stays_narrow():
    func = grid("B[i] = A[i + n]", threads=256)
    assert (widths(func, "ld"), widths(func, "st")) == ({4}, {16})
    assert_keeps_meaning(func, 3)


TWO_PASSES = """
acc = T.alloc_buffer((1,), "float32", scope="local")
acc[0] = T.float32(0)
for k in range(8):
    acc[0] += A[k * 64 + t]
for k in range(8):
    B[k * 64 + t] = A[k * 64 + t] - acc[0]
"""


def test_a_row_is_loaded_once_and_ahead_of_its_use():
    func = grid(TWO_PASSES, blocks=1)
    assert applied(func) == {"ahead", "kept"}
    assert re.findall(r"\b(ld\.global|add\.)\S*(?:f32|b32)", ptx(func))[:9] == ["ld.global"] * 8 + ["add."]
    assert_keeps_meaning(func)


@pytest.mark.parametrize(
    "body",
    [
        "for k in range(7):\n    B[i * 8 + k + 1] = B[i * 8 + k] + A[i * 8 + k]",
        "for k in range(8):\n    B[i * 8 + k] = A[i * 8 + k] + B[i * 8 + n]",
        "for k in range(4):\n    B[i * 4 + k] = A[i * 4 + k]\n    B[i * 4] = B[i * 4 + k] * T.float32(2)",
        "for k in range(n):\n    B[k * 64 + t] = A[8191 - (n - 1 - k) * 64 - t]",  # It ends with A.
        "for k in range(8):\n    if A[k * 64 + t] < T.float32(0):\n        B[t] = A[k * 64 + t + 8192]",
    ],
)
def test_no_load_passes_a_store_or_a_test_that_it_needs(body):
    assert_keeps_meaning(grid(body, blocks=1))


def test_loads_stay_behind_stores_that_may_overlap_them():
    body = "for k in range(8):\n    B[k * 64 + t] = A[k * 64 + t]"
    assert applied(grid(body, blocks=1)) != set()
    assert applied(grid(body, blocks=1, noalias=False)) == set()
