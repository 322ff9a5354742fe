"""What `ma.tile` refuses, at the author's line, and what it proves."""

import textwrap

import pytest

import tvm_memaccess as ma
from tvm_memaccess import tile

from ..support.compiled import codes, cuda


def kernel(body, walk="tile.walk(x.shape, (16, 32))", shape=(64, 128), dtype="float32"):
    """The body starts at line 5 of author.py, with `top`, `left` and the task's own tile `t`."""
    start = f"def kernel(x, picks, out):\n  for task in {walk}:\n    top, left = task.corner\n"
    start += "    t = tile.load(x, task.corner, (16, 32))\n"
    source = start + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    exec(compile(source, "author.py", "exec"), names := {"tile": tile})
    return tile.kernel(names["kernel"])(
        tile.array(shape, dtype), tile.array(64, "int32"), tile.array(shape, dtype)
    )


STORE = "\ntile.store(out, task.corner, t)"
MISTAKES = {
    "5: .*power of two": "t = tile.zeros((16, 24))",
    "5: .*do not broadcast": 't = t - tile.reduce(t, "max")',
    "5: .*Python cannot test": "t = t if top > 0 else -t",
    "5: .*in place of range": "for i in range(top): pass",
    "5: .*cannot be indexed so": "t = t[0]",
    "5: .*read with tile.load": "t = t + x",
    "5: .*one coordinate for each axis": "t = tile.load(x, top, (32,))",
    "5: .*must be an integer": "t = tile.load(x, (top / 2, left), (16, 32))",
    "5: .*M by K and of K by N": "t = tile.dot(t, t)",
    "5: .*gets float32 and float16": 't = tile.dot(t, t.T.astype("float16"))',
    "5: .*no way to combine": 't = tile.reduce(t, "mean")',
    "5: .*takes integers": "t = t // 2",
    "5: .*cannot hold 300": 't = tile.full((16, 32), 300, "int8")',
    "5: .*cannot be assigned": "out[top, left] = t",
    "5: .*inside another": "for _ in tile.walk(4, 1): pass",
    "5: .*cannot tell what": "for k in tile.loop(0, 8): pass",
    "5: .*give no result": "t = tile.atomic_add(out, task.corner, t) + t",
    "5: .*left by break": "for k in tile.loop(4):\n  break",
    "5: .*computed from tiles": 'for k in tile.loop(tile.reduce(tile.arange(4), "max")):\n  t = t + 1',
    "5: .*sets t without reading it": "for k in tile.loop(top):\n  t = left",
    "8: .*a loop or a walk that has ended": "for k in tile.loop(4):\n  u = t + 1\nt = u",
    "7: .*differs from one trip": "n = 0\nfor k in tile.loop(4):\n  t = t + n\n  n += 1",
    "7: .*differs from one trip ": "u = 0\nfor k in tile.loop(4):\n  u = u + t",
    "7: .*differs from one trip o": "a, b = x, out\nfor k in tile.loop(4):\n  t += tile.load(a, task.corner, (16, 32))\n  a, b = b, a",
    "7: .*before the loop, and": "u = tile.zeros(())\nfor k in tile.loop(4):\n  u = u + t",
    "6: .*kept for longer": "line = [t] * 5\nfor k in tile.loop(9):\n  line.append(line.pop(0) + 1)",
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_raised_at_its_line(words):
    with pytest.raises(ma.MemaccessError, match=f"^author.py:{words}"):
        kernel(MISTAKES[words] + STORE)


RACES = {
    "tile.store(out, (top, 0), t)": "5: two tasks may write",
    "tile.store(out, task.corner, tile.zeros((32, 32)))": "5: two tasks may write",
    "tile.store(out, (top // 2, left), t)": "5: two tasks may write",
    "tile.store(out, (top + left, 0), t)": "5: two tasks may write",
    "tile.store(out, (tile.load(picks, top), left), t)": "5: two tasks may write",
    "tile.store(out, (top, 0), t, where=left > 0)": "5: two tasks may write",
    "tile.store(out, (tile.minimum(top, 16), left), t)": "5: two tasks may write",
    "for k in tile.loop(2):\n  tile.store(out, (top + k, left), t)": "6: two tasks may write",
    "tile.store(out, (top + tile.arange(16)[:, None] // 2, left + tile.arange(32)), t)": "5: two elements",
    "tile.store(out, (tile.load(picks, top, (16,))[:, None], left + tile.arange(32)), t)": "5: two elements",
    "tile.store(x, task.corner, tile.load(x, (top + 1, left), (16, 32)))": "5: this reads .* another task",
    "tile.store(out, task.corner, t)\ntile.store(out, (top, left + 32), t)": "6: this writes .* another task",
    "tile.store(out, task.corner, tile.zeros((16, 64)), where=tile.arange(64) <= 32)": "5: two tasks may write",
    "n = top + tile.arange(32)\ntile.store(out, (n // x.shape[1], n % x.shape[1]), 1, where=left == 0)": "6: two tasks",
    "tile.atomic_add(x, (0, 0), t)": "5: two tasks may write",
}


@pytest.mark.parametrize("shape", [(64, 128), ("m", "n")])
@pytest.mark.parametrize("body", RACES)
def test_a_possible_race_is_refused(body, shape):
    with pytest.raises(ma.MemaccessError, match=f"^author.py:{RACES[body]}"):
        kernel(body, shape=shape)


@pytest.mark.parametrize("shape", [(64, 128), ("m", "n")])
@pytest.mark.parametrize(
    "body",
    [
        "tile.store(x, task.corner, t)",
        "tile.store(out, (left, top), t.T)",
        "tile.store(out, (top, 0), t, where=left == 0)",
        "tile.store(out, (x.shape[0] - 16 - top, left), t)",
        "tile.store(out[top : top + 16], (0, left), tile.zeros((64, 32)))",
        'tile.store(out, (top // 16, left), tile.reduce(t, "sum", 0))',
        "tile.store(out, (top + tile.load(picks, 0), left), t)",
        "tile.store(out, (top * 2 + tile.arange(16)[:, None] * 2, left + tile.arange(32)), t)",
        "for k in tile.loop(16):\n  tile.store(out, (top + k, left), tile.arange(32))",
        "n = top // 16\ntile.store(out, (n // 3 * 16, (n % 3 + left // 32 * 3) * 32), t)",
        "tile.atomic_add(out, (0, 0), t)",
        "tile.store(out, task.corner, tile.zeros((16, 64)), where=tile.arange(64) < 32)",
        "n, w = top // 16, x.shape[1] // 32 + 1\ntile.store(out, (n // w * 16, n % w * 32), t, where=left == 0)",
        "n = top + tile.arange(16)\ntile.store(out, (n // x.shape[1], n % x.shape[1]), 1, where=left == 0)",
    ],
)
def test_what_is_safe_is_proved(body, shape):
    assert "scheduled" in codes(kernel(body, shape=shape), "schedule")


@pytest.mark.parametrize(
    ("walk", "body", "arch", "words"),
    [
        ("", "h = (tile.arange(32) + left) * 0x2545F491\nt += h ^ h >> 16", "sm_80", "2: .*overflows"),
        ("stages=3", "", "sm_90a", "2: stages= is given"),
        ("roles=True", "t = tile.dot(t, tile.load(x, (0, 0), (32, 32)))", "sm_90a", "2: roles=True cannot"),
        ("", 't = t.astype("bfloat16")', "sm_75", "5: sm_75 has no bfloat16"),
        (
            "warps=1",
            "t += tile.reduce(tile.load(x, (0, 0), (4096, 32)), 'sum', 0)",
            "sm_80",
            "5: .*too large",
        ),
        (
            "",
            "t = tile.dot(tile.load(x, (0, 0), (16, 2048)), tile.load(x, (0, 0), (2048, 32)))",
            "sm_80",
            "2: .*shared memory",
        ),
    ],
)
def test_what_a_target_cannot_do_is_raised_at_its_line(walk, body, arch, words):
    func = kernel(body + STORE, f"tile.walk(x.shape, (16, 32), {walk})")
    with pytest.raises(ma.MemaccessError, match=f"^author.py:{words}"):
        cuda(func, arch)
