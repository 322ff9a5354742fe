"""The rule for a norm and the products of matrices with its one row."""
