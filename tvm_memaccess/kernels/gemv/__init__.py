"""The rule for products of matrices with a few rows, and for the norm of a lone row."""
