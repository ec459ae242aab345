"""Attention over the rows of a dense or paged cache."""
