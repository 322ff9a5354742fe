"""Our lowering passes. `order` puts them among TVM's own. An `x_plan` module decides, and `x` rewrites."""
