"""Markov chain Monte Carlo."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from programs.driver import Run, Transform

DIMENSIONS = 2000


def _scales() -> Array:
    return jnp.geomspace(0.3, 3.0, DIMENSIONS)


def numpyro_nuts(transform: Transform) -> Run:
    """NumPyro's NUTS, 4 chains of 600 steps in 2,000 dimensions, which it compiles for every run"""
    import numpyro
    from numpyro.infer import MCMC, NUTS

    def model(scales: Array) -> None:
        numpyro.sample("x", numpyro.distributions.Normal(0.0, scales))

    mcmc = MCMC(
        NUTS(model),
        num_warmup=200,
        num_samples=400,
        num_chains=4,
        chain_method="vectorized",
        progress_bar=False,
    )
    scales = _scales()

    def run() -> dict[str, Array]:
        mcmc.run(jax.random.key(0), scales)
        return mcmc.get_samples()

    return transform(run)


def blackjax_nuts(transform: Transform) -> Run:
    """BlackJAX's NUTS, 8 chains in 2,000 dimensions under `vmap`"""
    import blackjax

    scales = _scales()
    nuts = blackjax.nuts(lambda x: -0.5 * jnp.sum((x / scales) ** 2), 0.05, jnp.ones(DIMENSIONS))

    def sample(key: Array, positions: Array) -> Array:
        def one_step(states: blackjax.base.State, key: Array) -> tuple[blackjax.base.State, Array]:
            states, _ = jax.vmap(nuts.step)(jax.random.split(key, len(positions)), states)
            return states, states.position

        states = jax.vmap(nuts.init)(positions)
        return jax.lax.scan(one_step, states, jax.random.split(key, 5))[1]

    positions = scales * jax.random.normal(jax.random.key(1), (8, DIMENSIONS))
    return functools.partial(jax.jit(transform(sample)), jax.random.key(0), positions)
