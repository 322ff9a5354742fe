"""The translations, one module for each family of operators. Importing them fills `table.TABLE`."""

# ruff: noqa: F401
from . import (
    attention,
    experts,
    factories,
    indexing,
    norms,
    pointwise,
    pools,
    products,
    reductions,
    sampling,
    sorting,
    views,
)
