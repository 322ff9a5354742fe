"""Results and arguments behave as eager PyTorch's do: their memory, their strides, and updates in place."""

import gc
import re
import weakref

import pytest
import torch
from torch.nn import functional as F

import tvm_memaccess as ma
from tests.support.compiled import cuda
from tvm_memaccess.build import toolchain

from .support import INF, agrees, compiled, is_simulated, kernel_names, parts_of, storages

pytestmark = pytest.mark.anywhere


def test_results_keep_their_structure_and_types():
    agrees(
        lambda x, n: {"sum": x + n, "both": (x.T * 1e-9 * 1e9, n / 2), "size": len(x)},
        torch.randn(3, 4),
        torch.arange(4),
    )


SHARING = {
    "views of an input": lambda x: (x[1], x.T[1:], *x.split(2, 1), x.detach()),
    "views of a result": lambda x: (y := x.T * 2, y[1], *y.unbind(1), x[0], (x + 1)[1:]),
    "a broadcast": lambda x: ((x[:1] * 2).expand(3, 4),),
    "copies": lambda x: (
        x.clone(),
        x.T.reshape(-1),
        x + 1,
        x + 1,
        x.new_ones(3),
        x.new_ones(3),
        x.new_tensor([1.0, 2]),
    ),
}


@pytest.mark.parametrize("name", SHARING)
def test_results_share_memory_where_they_do_in_pytorch(name):
    run = compiled(SHARING[name])
    for x in torch.randn(5, 4)[2:], torch.randn(3, 4):
        got, wanted = run(x), SHARING[name](x)
        torch.testing.assert_close(got, wanted, check_stride=True)
        assert storages([x, *got]) == storages([x, *wanted])
        for result in got:
            result.zero_()  # The next call must not see it.


def test_results_have_eager_strides():
    def function(q, image):
        return (
            F.scaled_dot_product_attention(q, q, q),
            image.flip(2),
            F.log_softmax(image, 1),
            F.pixel_shuffle(image, 2),
        )

    q, image = torch.randn(1, 16, 2, 32).transpose(1, 2), torch.randn(2, 3, 3, 8).permute(0, 3, 1, 2)
    torch.testing.assert_close(
        compiled(function)(q, image), function(q, image), check_stride=True, rtol=1e-4, atol=1e-4
    )


def test_a_result_has_pytorchs_own_storage_and_is_freed_when_dropped():
    double, x = compiled(lambda x: x * 2), torch.ones(64)
    assert double(x).untyped_storage().resizable()
    gc.disable()
    try:
        result = weakref.ref(double(x))
        assert result() is None
    finally:
        gc.enable()


def test_an_input_may_have_gaps_repeat_itself_start_anywhere_or_be_negated_lazily():
    run, memory = compiled(lambda x: x * 2 + x.sum(0), dynamic=False), torch.randn(200)
    views = (
        memory[:48].view(6, 8),
        memory[1:49].view(6, 8),
        memory.view(20, 10)[:6, 1:9],
        memory[3:11].expand(6, 8),
    )
    for x in (*views, torch._neg_view(views[0])):
        torch.testing.assert_close(run(x), x * 2 + x.sum(0))


def write_a_row(cache, position, key):
    cache.index_copy_(1, position, key)
    return cache.sum(1)


def write_a_slice(cache, position, key):
    cache[:, 3:4] = key * 2
    return cache.sum(1)


def write_through_views(cache, position, key):
    for layer in range(2):
        cache[layer].view(-1, 2, 8)[position] = key[layer].view(1, 2, 8) + cache[0].sum()
    return cache[1].sum(0)


def write_transposed(cache, position, key):
    cache.transpose(0, 1)[position] += key.transpose(0, 1)
    return cache.amax(1)


@pytest.mark.parametrize("step", [write_a_row, write_a_slice, write_through_views, write_transposed])
def test_a_step_never_copies_its_cache(step):
    cache, position, key = torch.randn(2, 64, 16), torch.tensor([3]), torch.randn(2, 1, 16)
    run = agrees(step, cache, position, key, rtol=1e-4, atol=1e-3)
    assert not any(name.startswith("copy") for name in kernel_names(run))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profiler:
        run(cache, position, key)
    sizes = [max(event.cpu_memory_usage, event.device_memory_usage) for event in profiler.events()]
    assert 0 < max(sizes) < cache.nbytes
    assert not any(event.name == "aten::copy_" for event in profiler.events())


def test_a_cache_is_written_in_place_on_both_sides_of_pytorchs_operator():
    def step(cache, position, key):
        cache.index_copy_(1, position, key)
        cache.index_copy_(1, position + 1, torch.fft.rfft(cache).real[:, :1, :1] + key)
        return cache.sum(1)

    with pytest.warns(ma.MemaccessWarning, match="fft"):
        run = agrees(
            step, torch.randn(2, 8, 16), torch.tensor([3]), torch.randn(2, 1, 16), rtol=1e-4, atol=1e-4
        )
    assert parts_of(run)[0].segments == 2


def test_an_element_wise_update_is_one_kernel():
    def step(weight, moment, gradient):
        moment.mul_(0.9).add_(gradient)
        weight.sub_(moment, alpha=0.1)

    assert len(kernel_names(agrees(step, *torch.randn(3, 40, 8).clone().unbind()))) == 1


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def read_the_old_value_late(a, b):
    old = a.clone()
    a[1] = 7
    return a.softmax(0) @ old


def reverse(a, b):
    a.copy_(a.flip(0))
    b.zero_()
    return a + 1, a.clone()


@pytest.mark.parametrize("step", [swap, read_the_old_value_late, reverse])
def test_an_update_waits_for_the_readers_of_the_old_value(step):
    agrees(step, torch.randn(4, 4), torch.randn(4, 4))


def test_an_updated_input_may_start_anywhere_or_have_gaps():
    run = compiled(lambda x: x.add_(1) * 2, dynamic=False)
    for part in slice(1, 9), slice(0, 16, 2):
        memory = torch.zeros(16)
        assert run(memory[part]).tolist() == [2] * 8
        assert memory.sum() == memory[part].sum() == 8


def add_rows(x, index):
    return x.new_zeros(6, 16).index_add_(0, index, x)


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 8), (torch.half, 8), (torch.bfloat16, 16), (torch.half, 12)]
)
def test_gathered_rows_are_added_as_vectors_if_they_are_aligned(dtype, width):
    def messages(x, source, target):
        return x.index_add(0, target, x[source])

    args = torch.randint(-3, 4, (9, width)).to(dtype), *torch.randint(9, (2, 40))
    agrees(messages, *args, rtol=0, atol=0)
    if is_simulated():
        sass = toolchain.to_sass(cuda(ma.from_torch(messages, *args)), "sm_90")
        assert bool(re.search(r"RED\S*(F32x4|F16x8)", sass)) == (width != 12)


def test_rows_are_added_by_index():
    agrees(add_rows, torch.randn(40, 16), torch.randint(6, (40,)))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_a_deterministic_sum_does_not_depend_on_the_order(deterministic):
    x, index, order = (
        torch.randn(300, 16) * torch.randn(300, 1).exp() ** 4,
        torch.randint(6, (300,)),
        torch.randperm(300),
    )
    x[0, 0], x[1, 1] = INF, 1e-30
    got = (run := compiled(add_rows))(x, index)
    assert torch.equal(got, run(x[order], index[order]))
    torch.testing.assert_close(
        got, x.new_zeros(6, 16).double().index_add(0, index, x.double()).float(), rtol=2e-7, atol=0
    )


def test_a_deterministic_store_keeps_the_last_value(deterministic):
    x, index = torch.randn(300, 16), torch.arange(300) % 7 % 6
    got = compiled(lambda x, index: x.new_zeros(6, 16).index_put((index,), x))(x, index)
    assert torch.equal(got, x[[max((index == row).nonzero()).item() for row in range(6)]])


@pytest.mark.parametrize(
    "numbers",
    [
        [3, -9, 3, 300],
        [[8, 12, 9], [13, 10, 14]],
        [5, 5, 5, 5, 2, 2, 2, 2, -1],
        [1, 0, 3, 2, 5, 4, 7, 7],
        [0, 1 << 40],
    ],
)
def test_a_constant_list_of_integers_keeps_its_values(numbers):
    """Most of these become formulas of their index."""

    def function(x):
        constant = torch.tensor(numbers, device=x.device)
        return (
            constant + x[0],
            x[constant % 16],
            (constant.T if constant.ndim > 1 else constant).to(torch.int8) * x[1],
        )

    agrees(function, torch.arange(16) * 3 + 1)
