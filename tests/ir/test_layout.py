import itertools

import pytest
from tvm.tirx.layout import S, TileLayout, laneid

from tvm_memaccess.ir.build import new_buffer
from tvm_memaccess.ir.layout import MMA_A, MMA_B, MMA_B_X4, MMA_C, MMA_C_X4, coalesced
from tvm_memaccess.tile.parts.tiles import SharedTile


def elements(layout):
    places = itertools.product(range(layout.threads), range(layout.registers))
    return {place: tuple(layout.element(*place)) for place in places}


@pytest.mark.parametrize(
    ("layout", "in_the_manual"),
    [
        (MMA_A, lambda group, pair, i: (group + 8 * (i // 2 % 2), 2 * pair + i % 2 + 8 * (i // 4))),
        (MMA_B, lambda group, pair, i: (group, 2 * pair + i % 2 + 8 * (i // 2))),
        (MMA_C, lambda group, pair, i: (group + 8 * (i // 2), 2 * pair + i % 2)),
    ],
)
def test_the_operands_of_mma_are_as_ptx_defines_them(layout, in_the_manual):
    for (lane, register), element in elements(layout).items():
        assert element == in_the_manual(lane // 4, lane % 4, register)


def test_a_layout_is_the_inverse_of_tvms():
    theirs = TileLayout(S[(2, 8, 4, 2) : (2, 4 @ laneid, 1 @ laneid, 1)])
    for (lane, register), (row, column) in elements(MMA_C).items():
        place = theirs.apply(row * 8 + column)
        assert (int(place["laneid"]), int(place["m"])) == (lane, register)


@pytest.mark.parametrize(
    "layout",
    [
        MMA_B_X4,
        MMA_C_X4.covering((32, 64)).over_threads(1, 2),
        coalesced((16, 64), 128, 0, 4),
        coalesced((4, 8), 256, 1),
    ],
)
def test_each_element_has_one_place(layout):
    held = elements(layout)
    assert sorted(held.values()) == list(itertools.product(*map(range, layout.shape)))
    for own in itertools.product(*map(range, layout.own_shape)):
        assert tuple(layout.own_element(5, own)) == held[5, layout.own_register(own)]


def test_threads_along_no_axis_hold_copies():
    held = elements(MMA_A.over_threads(None, 2))
    assert all(held[lane + 32, register] == held[lane, register] for lane, register in elements(MMA_A))


def test_a_coalesced_layout_gives_neighbours_neighbouring_vectors():
    layout = coalesced((8, 64), 128, contiguous=1, vector=4)
    assert layout.adjacent(1) == 4
    assert [layout.element(thread, 0) for thread in (0, 1, 16)] == [[0, 0], [0, 4], [1, 0]]


@pytest.mark.parametrize("k", [32, 64, 128])
@pytest.mark.parametrize("layout", [MMA_A, MMA_B_X4])
def test_a_swizzle_is_one_to_one_and_ldmatrix_has_no_bank_conflict(layout, k):
    rows = layout.shape[0]
    tile = SharedTile(
        new_buffer("S", rows * k, "float16"), (rows, k), contiguous=1, stride=k, swizzled_for=layout
    )
    assert sorted(map(tile.address, itertools.product(range(rows), range(k)))) == list(range(rows * k))
    for register in range(0, layout.registers, 2):  # Each pair of registers is one 8x8 matrix.
        starts = (tile.address(layout.element(4 * row, register)) for row in range(8))
        assert len({start // 8 % 8 for start in starts}) == 8
