"""Sparse values stay sparse: an optimiser computes only the rows that a batch has touched.

The gradient of a lookup is zero but for a few rows. `background` follows that through a program: it
finds, for each value, the rows on which it may differ from a constant or from some buffer. `rows`
computes a value on just those rows, by the same operations in the same order, after repeated
indices have been summed as they were before. The rules in the other files put the two together.

Adding zero can turn -0.0 into 0.0, and on some hardware a subnormal number too. A row that isn't
touched keeps those as they are.
"""
