"""The one account of how a call's Python objects become arrays, and come back.

- `statics` says which leaves may be compiled in, and `boxes` carries those and shared nodes
  through `jax.jit`.
- `survey` describes objects by path, so that every change to them can be found and named, and
  `writes` finds the changes that would be lost, with the help of `forwarding`. `watch` tells
  quickly that there is none.
- `staging` traces a function on the caller's own objects, in which `references` then replaces the
  tracers. `closures` finds the arrays that a function closes over.
- `nnx_objects` is all that these know of Flax NNX.
"""
