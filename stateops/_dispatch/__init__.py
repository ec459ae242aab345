"""The compilation target, and the choice among the implementations of an operator."""
