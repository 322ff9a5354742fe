"""Tiles in shared memory and registers, and `copy`, `mma`, `reduce` and `map_` over them."""
