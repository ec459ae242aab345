"""A program as a graph that rules can edit, and what can be told about its values."""
