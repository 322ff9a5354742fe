"""A tiled matmul in Triton, tuned over a few tiles, as a peer. It sums in float32, without TF32."""

import torch
import triton
import triton.language as tl

TILES = [(128, 256, 64, 8, 3), (128, 128, 32, 4, 4), (128, 64, 64, 4, 4), (64, 64, 64, 4, 5)]
CONFIGS = [
    triton.Config({"ROWS": m, "COLUMNS": n, "DEPTH": k}, warps, stages) for m, n, k, warps, stages in TILES
]


@triton.autotune(CONFIGS, key=["m", "n", "k", "a_row", "b_step"])
@triton.jit
def kernel(
    a,
    b,
    c,
    m,
    n,
    k,
    a_row,
    a_step,
    b_step,
    b_column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    matrix = tl.program_id(2)
    a, b, c = a + matrix * m * k, b + matrix * k * n, c + matrix * m * n
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        steps = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * a_row + steps[None, :] * a_step, (rows < m) & (steps[None, :] < k), 0.0)
        right = tl.load(
            b + steps[:, None] * b_step + columns * b_column, (steps[:, None] < k) & (columns < n), 0.0
        )
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


def triton_matmul(a, b):
    (*batch, m, k), n = a.shape, b.shape[-1]
    c = torch.empty((*batch, m, n), dtype=a.dtype, device=a.device)
    kernel[lambda tile: (triton.cdiv(m, tile["ROWS"]), triton.cdiv(n, tile["COLUMNS"]), *batch)](
        a, b, c, m, n, k, *a.stride()[-2:], *b.stride()[-2:]
    )
    return c


def triton_linear(x, w, bias=None):
    y = triton_matmul(x.flatten(0, -2), w.T).unflatten(0, x.shape[:-1])
    return y if bias is None else y + bias


def tune_again():
    """Forgets the tiles that were chosen while other processes used the GPU."""
    kernel.cache.clear()
