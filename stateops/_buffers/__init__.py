"""Buffers built on `sequence_slice`: packing, two key-value caches and a ring."""
