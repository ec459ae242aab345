"""`at`: `paths` finds a part of a pytree, `selection` its rows, and `api` updates them."""
