"""`sequence_slice`. A call goes one way: `api`, `primitives`, `lowering`, `sharded`, a back end."""
