"""`flax.nnx`, or an error that says how to get versions of JAX and Flax that work together."""

import flax
import jax

try:
    from flax import nnx
except ImportError as error:
    # NNX imports private names of JAX, so a new JAX can break it until Flax's next release.
    raise ImportError(
        f"stateops.nnx needs flax.nnx, which Flax {flax.__version__} can't import on jax "
        f"{jax.__version__} ({error}). The rest of stateops works here. To fix the install, run: "
        f'pip install --upgrade flax "jax!={jax.__version__}"'
    ) from error

__all__ = ["nnx"]
