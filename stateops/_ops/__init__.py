"""The operators: their checks, semantics and gradients."""
