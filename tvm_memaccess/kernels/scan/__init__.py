"""The rule for running sums and products."""
