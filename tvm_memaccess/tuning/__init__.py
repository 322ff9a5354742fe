"""`ma.tune`: builds the candidates for each function, checks them and times them."""
