"""`ma.from_torch` uses the back end's table, and gives a module that any of TVM's pipelines can build."""

import pytest
import torch
import tvm
from torch import nn
from torch.nn import functional as F

import tvm_memaccess as ma
from tests.support.hopper import HOPPER, kernels_of
from tvm_memaccess.runtime import gpu

from .support import NAN


def simulated(mod, *inputs):
    results = ma.simulate(mod, HOPPER, *(x.numpy() for x in inputs))
    return tuple(map(torch.from_numpy, results)) if isinstance(results, tuple) else torch.from_numpy(results)


def host_code(mod):
    def modules(module):
        return [module, *(each for inner in module.imports for each in modules(inner))]

    return "".join(
        each.inspect_source("ll") for each in modules(ma.compile(mod, HOPPER).mod) if each.kind == "llvm"
    )


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, shift=None, *, scale):
        return self.layer(x).relu().flatten(0, 1) * scale + shift


def test_it_takes_keyword_inputs_and_dynamic_shapes():
    model, (scale, shift) = Scaled(), torch.randn(2, 16)
    axes = {"x": {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}, "scale": None, "shift": None}
    mod = ma.from_torch(model, torch.randn(2, 3, 16), scale=scale, shift=shift, dynamic_shapes=axes)
    for x in torch.randn(1, 1, 16), torch.randn(5, 7, 16):
        torch.testing.assert_close(simulated(mod, x, scale, shift), model(x, shift, scale=scale))


def test_a_function_is_planned_for_the_sizes_given():
    """A thread takes 16 bytes only if that leaves every SM some blocks."""

    def has_vectors(length):
        mod = ma.from_torch(
            lambda x: x * 2, torch.randn(length), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
        )
        return "float4" in "".join(kernels_of(mod).values())

    assert has_vectors(1 << 20) and not has_vectors(200)


def test_a_cpu_builds_it_too():
    def function(x, ids):
        total = torch.zeros(4, 6).index_add(0, ids, x[ids])
        return total.amax(1), x.relu().expm1(), ids.int() * 2**30 * 4, x.new_ones(0), x.sort().values

    x, ids = torch.randn(4, 6), torch.tensor([3, 1, 3])
    x[1, 2] = NAN
    main = tvm.relax.VirtualMachine(tvm.compile(ma.from_torch(function, x, ids), "llvm"), tvm.cpu())["main"]
    got = tuple(map(torch.from_dlpack, main(*map(tvm.runtime.from_dlpack, (x, ids)))))
    torch.testing.assert_close(got, function(x, ids), equal_nan=True)


def test_its_printed_form_is_read_back():
    mod = ma.from_torch(lambda x, ids: x[ids].relu().amax(0), torch.randn(4, 6), torch.tensor([3, 1]))
    for func in (func for func in mod.functions.values() if isinstance(func, tvm.tirx.PrimFunc)):
        tvm.ir.assert_structural_equal(
            tvm.script.from_source(func.script()).body, func.body, map_free_vars=True
        )


def test_cond_runs_only_its_branch():
    def chosen(x, ids):
        return torch.cond(x.sum() > 0, lambda x, ids: x[ids] * 2, lambda x, _: x[:2].sin(), (x, ids)) + 1

    mod = ma.from_torch(chosen, x := torch.rand(4), torch.tensor([1, 2]))
    for args in (x, torch.tensor([3, 0])), (-x, torch.tensor([99, 0])):
        torch.testing.assert_close(simulated(mod, *args), chosen(*args))


def test_a_softmax_from_float16_to_float32_is_not_rounded_to_float16():
    mod = ma.from_torch(lambda x: torch.ops.aten._softmax(x, -1, True), x := (torch.randn(4, 64) * 6).half())
    torch.testing.assert_close(simulated(mod, x), x.float().softmax(-1), rtol=1e-4, atol=0)


def test_sorts_use_neither_the_host_nor_tvms_pool():
    code = host_code(ma.from_torch(lambda x: (x.sort()[0], x[:, :6].median(-1)[0]), torch.randn(3, 600)))
    assert "tvm.contrib.sort" not in code and "@__TVMBackendAllocWorkspace," not in code


def test_attention_skips_the_tiles_of_a_mask_that_is_computed_from_positions():
    def attend(q):
        places = torch.arange(72)
        sequence = (places.diff(prepend=places[:1] - 1) != 1).cumsum(0)
        mask = (places[None] <= places[:, None]) & (sequence[None] == sequence[:, None])
        return F.scaled_dot_product_attention(q, q, q, mask)

    (source,) = kernels_of(ma.from_torch(attend, torch.randn(1, 2, 72, 32).half())).values()
    assert "ma_wgmma_m64" in source and "steps" in source


REFUSED = {
    r"running_mean in place.*eval": nn.BatchNorm1d(6),
    "draws random numbers": nn.Dropout(),
    r"aten.special_airy_ai.*no kernel": torch.special.airy_ai,
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_it_cannot_import_raises(words):
    with pytest.raises(ma.MemaccessError, match=words):
        ma.from_torch(REFUSED[words], torch.randn(4, 6))


@pytest.mark.gpu
def test_a_model_may_be_on_the_gpu():
    layers = nn.Sequential(nn.Linear(6, 600), nn.BatchNorm1d(600)).eval()
    x = torch.randn(4, 6)
    executable = ma.compile(
        ma.from_torch(lambda x: layers(x).sort().values, x), {"kind": "cuda", "arch": gpu.architecture()}
    )
    result = tvm.relax.VirtualMachine(executable, tvm.cuda())["main"](tvm.runtime.from_dlpack(x))
    torch.testing.assert_close(torch.from_dlpack(result), layers(x).sort().values)
