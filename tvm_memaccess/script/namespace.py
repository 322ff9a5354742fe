"""`T.memaccess`, through which a printed script is read back."""

import functools
from types import SimpleNamespace

from tvm.tirx.script.builder.ir import register_script_namespace

from ..ir import arithmetic, ops
from ..ir.ops.definition import PREFIX

_CALLS = {name: functools.partial(ops.call, name) for name, op in ops.TABLE.items() if op.in_scripts}
register_script_namespace(
    "memaccess",
    SimpleNamespace(**{n.removeprefix(PREFIX): f for n, f in _CALLS.items()}, **arithmetic.FUNCTIONS),
)
