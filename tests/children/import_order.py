"""`import_order.py before|after` imports Flax before stateops, or after a first use of it."""

import sys

if sys.argv[1] == "before":
    import flax  # noqa: F401

import stateops as so

variables = so.Resources({1: 2})
assert ("flax" in sys.modules) == (sys.argv[1] == "before")

from flax import serialization  # noqa: E402

assert serialization.from_bytes(variables, serialization.to_bytes(variables))[1] == 2
assert serialization.is_serializable(so.KVCache) and serialization.is_serializable(so.RingBuffer)
assert "stateops" not in type(serialization.__spec__.loader).__module__
