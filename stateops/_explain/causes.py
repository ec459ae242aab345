"""Each way in which a leaf can miss being updated in place: its verdict, and the remedy."""

from typing import NamedTuple

from stateops._explain.findings import Verdict


class Cause(NamedTuple):
    verdict: Verdict
    remedy: str  # a format string, with at most one field


IN_PLACE = Cause("in place", "")
UNCHANGED = Cause("unchanged", "")
CREATED = Cause(
    "created", "This call makes it: to judge later calls, explain the state that this one returns."
)
NOT_DONATED = Cause("not donated", "Each call allocates it anew. {}.")
DONATED_INSIDE = Cause(
    "not donated", "Only a nested jit donates, which has no effect. {}, on the outermost function."
)
DONATION_OFF = Cause("not donated", "JAX donates nothing while {} is on: turn it off.")
SPARE = Cause("not reused", "It is donated, but no output takes its buffer. It needn't be donated.")
DROPPED = Cause("not reused", "The step doesn't return it: return it, or pass it as an argument.")
DRIFTS = Cause("not reused", "It goes in as {}: return the type it came in.")
WIDENED = Cause(
    "not reused",
    "It goes in as {}, because with jax_enable_x64 on, a 64-bit operand such as a NumPy scalar "
    "widens it: cast that operand.",
)
GROWS = Cause(
    "not reused", "It goes in as {}: make it at its largest size, and write to it by index."
)
PRUNED = Cause(
    "not reused",
    "The compiler drops an input that the step never reads: use stateops.jit, or keep_unused=True.",
)
MISPLACED = Cause(
    "not reused",
    "It comes out with another sharding or layout: use stateops.jit, or make out_shardings the "
    "same as the input's.",
)
MISPAIRED = Cause(
    "not reused",
    "jax.jit pairs donated buffers with outputs by order, and gave this leaf's to another "
    "output of its shape: use stateops.jit, which pairs them by path.",
)
SWAPPED = Cause(
    "copied",
    "It is filled from {}, and a buffer can't change path: swap the leaves outside the step.",
)
RETURNED = Cause(
    "copied", "The step's output holds it too, in a second buffer: read it from the state instead."
)
OLD_VALUE_LIVES = Cause(
    "copied",
    "The old value is still needed when the new one is written: read or return only the updated "
    "array, and keep any row that you need from before in the state.",
)
OLD_VALUE_LIVES_IN_LOOP = Cause(
    "copied",
    "Each iteration of a loop needs the old value after writing the new one: read only the updated "
    "array, as by sampling after adding.",
)
GRADIENT_OF_WRITES = Cause(
    "copied",
    "The backward pass of a loop reads each row that was written and then clears it, which makes "
    "XLA copy: write with stateops.at or stateops.sequence_slice.",
)
BRANCHED = Cause(
    "copied",
    "A cond, or a read of the old value, makes XLA keep two versions: write outside the cond, "
    'skipping with an index past the end and mode="drop", and read only the updated array.',
)
RESHAPED = Cause(
    "copied",
    "A reshape, or a read of the old value, makes XLA keep two versions: write to it in the shape "
    "that it is stored in, and read only the updated array.",
)
RELAID = Cause(
    "copied",
    "It is moved to another layout and back: store it in the shape and axis order that the write "
    "uses.",
)
STAGED = Cause(
    "copied",
    "XLA moves it to another kind of memory and back; on a TPU it does so only with leaves that "
    "fit on the chip, so check the step at its real size.",
)
HARMLESS = Cause(
    "copied",
    "XLA copies a leaf that the step rewrites whole anyway, since the old value is read after "
    "the new one is written. Only strict=True fails it: don't return or keep the old value.",
)
CAST = Cause("converted", "All of it is cast to write a part: cast the rows, and not the buffer.")
CONVERTED = Cause(
    "converted",
    "XLA converts all of it to write a part, as it does for narrow types on a CPU: write with "
    "stateops.at or stateops.sequence_slice.",
)
CONVERTED_BY_KERNEL = Cause(
    "converted",
    "This implementation of sequence_slice makes XLA convert all of it: use implementation=None, "
    "and explicit mesh axes if it is sharded.",
)
MASKED = Cause(
    "rewritten",
    "A mask rewrites all of it, as does vmap of cond or while_loop: write by index, and give the "
    "condition to stateops.at as where=.",
)
SPREAD = Cause(
    "rewritten",
    "A few rows are spread into a full-size array that is combined with all of it, as by jnp.pad, "
    "a one-hot product or .at[].divide: read those rows, compute on them, and set them.",
)
VISITS_EVERY_ROW = Cause(
    "rewritten", "A loop writes every row to change a few: write those rows by index, with no loop."
)
SPARSE_GRADIENT = (
    "The gradient is as large as the table, though a batch touches a few rows: differentiate with "
    "respect to table[ids], and apply that with .at[ids].add."
)
DENSE_GRADIENT = Cause("rewritten", SPARSE_GRADIENT)
RESTACKED = Cause(
    "rewritten",
    "It is taken apart and put together again, as by jnp.stack or scan's xs and ys: carry the "
    "whole array, and write to it with .at[layer, row].",
)
SHIFTED = Cause(
    "rewritten",
    "Its rows are only moved: leave them where they are and move an index, as a ring buffer does.",
)
GATHERED = Cause(
    "gathered",
    "Its shards are sent between devices for the write: scatter with an array of indices, and "
    "don't slice or reshape across a sharded axis.",
)
SUMMED = Cause(
    "gathered",
    "Each device adds its own rows, and all of it is then summed across them: replicate the rows "
    "and their indices before the write.",
)
OPAQUE = Cause(
    "unknown",
    "It comes out of {}, which can't be seen into; if that is your kernel or callback, "
    "give it input_output_aliases.",
)
UNREADABLE = Cause(
    "unknown", "The compiled program couldn't be read ({}); look at its as_text() yourself."
)

NOTES = (CREATED, SPARE)  # these never fail a report
