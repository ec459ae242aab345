"""Buffers built on `sequence_slice`: packing, a key-value cache and a ring."""
