"""`explain`, in the order that a step passes through it.

1. `calls` lowers it, and `program` compiles it and reads the HLO into a graph (`hlo`, `flow`).
2. `slots` says which of its arrays are state.
3. `judge` gives a verdict to each of those (`updates`) and to each loop's buffers (`carries`), by
   where their data goes (`follow`, `sparsity`). `diagnose` picks one of the `causes`.
4. `advice` judges the program again as `in_place` would rewrite it, and makes the `report`.
"""
