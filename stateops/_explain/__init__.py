"""Telling from its compiled program whether a step updates its state in place."""
