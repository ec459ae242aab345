"""A gradient keeps the rows that a loop overwrote, and not a copy of its buffer for each iteration.

`grad` of a `scan` stacks whatever the backward pass needs among its `ys`, and a second `scan` takes
those as `xs`. `stacks` matches such a pair. `log` lets the second loop carry the buffer, and take
it back one iteration at a time. `recipes` computes a saved view again from the buffer.
"""
