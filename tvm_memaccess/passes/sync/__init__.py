"""Places block, warp and named barriers."""
