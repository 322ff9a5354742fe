"""The rule for reductions: softmax, norms, sums and GEMV."""
