"""Quasi-Newton and evolutionary optimisers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from programs.driver import Run, Transform


def _loss(x: Array, target: Array) -> Array:
    scales = jnp.geomspace(1.0, 30.0, len(x))
    return jnp.sum(scales * (x - target) ** 2 + jnp.logaddexp(x, -x))


def _targets() -> Array:
    return jax.random.normal(jax.random.key(0), (16, 10_000))


def optax_lbfgs(transform: Transform) -> Run:
    """Optax's L-BFGS, 16 problems in 10,000 dimensions under `vmap`"""
    import optax

    def solve(target: Array) -> Array:
        fun, solver = functools.partial(_loss, target=target), optax.lbfgs()
        value_and_grad = optax.value_and_grad_from_state(fun)

        def step(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            x, state = carry
            value, grad = value_and_grad(x, state=state)
            updates, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=fun)
            return optax.apply_updates(x, updates), state

        def goes_on(carry: tuple[Array, Any]) -> Array:
            count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
            return (count == 0) | ((count < 15) & (optax.tree.norm(grad) >= 1e-3))

        x = jnp.zeros_like(target)
        return jax.lax.while_loop(goes_on, step, (x, solver.init(x)))[0]

    return functools.partial(jax.jit(transform(jax.vmap(solve))), _targets())


def optimistix_lbfgs(transform: Transform) -> Run:
    """Optimistix's L-BFGS, 16 problems in 10,000 dimensions under `vmap`"""
    import optimistix as optx

    def solve(target: Array) -> Array:
        solver, x = optx.LBFGS(rtol=1e-4, atol=1e-4), jnp.zeros_like(target)
        return optx.minimise(_loss, solver, x, args=target, max_steps=20, throw=False).value

    return functools.partial(jax.jit(transform(jax.vmap(solve))), _targets())


def evosax_cma(transform: Transform) -> Run:
    """evosax's CMA-ES, 16 generations of 64 in 256 dimensions"""
    from evosax.algorithms import CMA_ES

    start, target = jnp.zeros(256), jax.random.normal(jax.random.key(0), (256,))
    strategy = CMA_ES(population_size=64, solution=start)
    params = strategy.default_params

    def generation(state: Any, key: Array) -> tuple[Any, Array]:
        first, second = jax.random.split(key)
        population, state = strategy.ask(first, state, params)
        fitness = jax.vmap(_loss, (0, None))(population, target)
        state, _ = strategy.tell(second, population, fitness, state, params)
        return state, fitness.min()

    def evolve(key: Array) -> tuple[Array, Array]:
        state = strategy.init(key, start, params)
        state, best = jax.lax.scan(generation, state, jax.random.split(key, 16))
        return state.mean, best

    return functools.partial(jax.jit(transform(evolve)), jax.random.key(1))
