"""The translations, one module for each family of operators. Importing them fills `table.TABLE`."""

from . import attention, factories, indexing, norms, pointwise, pools, products, reductions, sorting, views

__all__ = [
    "attention",
    "factories",
    "indexing",
    "norms",
    "pointwise",
    "pools",
    "products",
    "reductions",
    "sorting",
    "views",
]
