"""`in_place`: rewrites a jaxpr so that XLA can run it without copying its buffers."""
