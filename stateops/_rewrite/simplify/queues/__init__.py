"""Queues that shift stay where they are: `jnp.roll`, or `concatenate([x[1:], row])`.

`shifts` recognises the ways to write one. `offsets` has a loop carry an offset in place of moving
the rows. `standstill` skips a roll whose traced shift is zero.
"""
