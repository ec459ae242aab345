"""Arrays, indices and their checks, placement, ownership, tracing, and JAX versions."""
