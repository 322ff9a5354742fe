"""Stock TensorIR kernels, each with a NumPy reference and expectations over its PTX.

*Safety* is what any correct compiler meets; a *gain* is what a good optimiser adds. Each case stands
for a kind of kernel. To add one, append a `Case` to `CASES` in one of the modules.
"""

import numpy as np

from . import barriers, loads, pipelines

CASES = barriers.CASES + pipelines.CASES + loads.CASES


def launches(case):
    """Each launch's leading arguments, and the values that the last ones must hold afterwards."""
    for inputs in case.inputs(np.random.default_rng(0)):
        outputs = case.reference(*inputs)
        yield inputs, outputs if isinstance(outputs, tuple) else (outputs,)
