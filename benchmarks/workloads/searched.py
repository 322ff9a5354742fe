"""Schedules that MetaSchedule samples with TVM's asynchronous pipeline."""

from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

from tvm_memaccess.build.environment import name_frozen_modules
from tvm_memaccess.core.arch import cuda_target

OPERATORS = {
    "matmul 1024x1024x1024": (topi.nn.matmul, [(1024, 1024), (1024, 1024)], lambda a, b: a @ b),
    "dense 32x4096x4096": (topi.nn.dense, [(32, 4096), (4096, 4096)], lambda x, w: x @ w.T),
    "batched matmul 32x256x256x128": (
        topi.nn.batch_matmul,
        [(32, 256, 128), (32, 256, 128)],
        lambda a, b: a @ b.transpose(0, 2, 1),
    ),
}


def sampled(operator, shapes, count, arch):
    """Valid schedules, drawn at random. Before sm_80, MetaSchedule adds no asynchronous pipeline."""
    name_frozen_modules()
    inputs = [te.placeholder(shape) for shape in shapes]
    context = ms.TuneContext(
        te.create_prim_func([*inputs, operator(*inputs)]),
        target=cuda_target(arch),
        space_generator=ms.space_generator.PostOrderApply(None, "cuda", "cuda", "cuda"),
        search_strategy="replay-trace",
        rand_state=2,
        num_threads=1,
    )
    context.pre_tuning(count, count, context.generate_design_space())
    return [candidate.sch.mod for candidate in context.generate_measure_candidates()]


def is_asynchronous(mod):
    return "software_pipeline_async_stages" in mod.script()
