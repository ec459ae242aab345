"""The ragged copy on valid segments: one file per implementation, and one that chooses."""
