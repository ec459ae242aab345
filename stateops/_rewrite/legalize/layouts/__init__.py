"""A product gets its large operand as it lies in memory, without a copy in every iteration.

XLA's CPU back end copies an operand of a matrix product unless it is a whole array whose batch axes
come first, and moves nothing out of a loop. Its other back ends choose a layout for a carry
themselves, so these rules are only for a CPU. They move values, and sum the same products.

`views` works out how an operand lies in its buffer. `products` reads it from there, `carries`
keeps a carry in the order that is read, `stacks` carries the layers of a stack apart, and
`invariants` prepares a constant operand before its loop.
"""
