"""`ma.explain`: the passes' decisions as data, text and JSON."""
