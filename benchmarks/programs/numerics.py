"""Differential equations, linear systems, optimal transport and state-space models."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from programs.driver import Run, Transform


def diffrax_ode(transform: Transform) -> Run:
    """Diffrax's adaptive Tsit5, 16 systems of 256 equations saved at 512 times, under `vmap`"""
    import diffrax

    def field(t: Array, y: Array, rate: Array) -> Array:
        return rate * (jnp.roll(y, 1) - 2 * y + jnp.roll(y, -1)) + y * (1 - y)

    def solve(start: Array, rate: Array) -> Array:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            t0=0,
            t1=10,
            dt0=0.01,
            y0=start,
            args=rate,
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, 512)),
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
        ).ys

    starts = 0.1 * jax.random.uniform(jax.random.key(0), (16, 256))
    return functools.partial(jax.jit(transform(jax.vmap(solve))), starts, jnp.linspace(1, 10, 16))


def lineax_gmres(transform: Transform) -> Run:
    """Lineax's GMRES, 8 systems of 10,000 equations under `vmap`"""
    import lineax as lx

    def solve(vector: Array, shift: Array) -> Array:
        operator = lx.FunctionLinearOperator(
            lambda x: (2 + shift) * x - 1.2 * jnp.roll(x, 1) - 0.8 * jnp.roll(x, -1),
            jax.ShapeDtypeStruct(vector.shape, vector.dtype),
        )
        return lx.linear_solve(operator, vector, lx.GMRES(rtol=1e-4, atol=1e-4)).value

    vectors = jax.random.normal(jax.random.key(0), (8, 10_000))
    return functools.partial(jax.jit(transform(jax.vmap(solve))), vectors, jnp.linspace(0.2, 1, 8))


def ott_sinkhorn(transform: Transform) -> Run:
    """OTT's Sinkhorn, 8 pairs of clouds of 512 points under `vmap`"""
    from ott.geometry import pointcloud
    from ott.solvers import linear

    def solve(x: Array, y: Array) -> tuple[Array, Array]:
        output = linear.solve(pointcloud.PointCloud(x, y))
        return output.reg_ot_cost, output.f

    x, y = jax.random.normal(jax.random.key(0), (2, 8, 512, 4))
    return functools.partial(jax.jit(transform(jax.vmap(solve))), x, y + 1)


def dynamax_smoother(transform: Transform) -> Run:
    """Dynamax's Kalman smoother, 8 series of 500 steps with 32 states under `vmap`"""
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    model = LinearGaussianSSM(state_dim=32, emission_dim=8)
    params, _ = model.initialize(jax.random.key(0))

    def smooth(params: Any, emissions: Array) -> tuple[Array, Array]:
        posterior = model.smoother(params, emissions)
        return posterior.marginal_loglik, posterior.smoothed_means

    emissions = jax.random.normal(jax.random.key(1), (8, 500, 8))
    return functools.partial(jax.jit(transform(jax.vmap(smooth, (None, 0)))), params, emissions)
