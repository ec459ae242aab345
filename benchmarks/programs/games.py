"""Tree search, and batches of environments that reset themselves."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from programs.driver import Run, Transform


def mctx_search(transform: Transform) -> Run:
    """mctx's MuZero search, 16 trees of 64 simulations"""
    import mctx

    trees, actions, width = 16, 82, 256
    shapes = {"action": (actions, width), "dynamics": (width, width), "policy": (width, actions)}
    params = {
        name: jax.random.normal(jax.random.key(i), shape) / shape[0] ** 0.5
        for i, (name, shape) in enumerate(shapes.items())
    }

    def recurrent(params: Any, key: Array, action: Array, embedding: Array) -> tuple[Any, Array]:
        embedding = jnp.tanh(embedding @ params["dynamics"] + params["action"][action])
        output = mctx.RecurrentFnOutput(
            reward=embedding[:, 0],
            discount=jnp.full(trees, 0.99),
            prior_logits=embedding @ params["policy"],
            value=embedding[:, 1],
        )
        return output, embedding

    def search(params: Any, key: Array, embedding: Array) -> Any:
        root = mctx.RootFnOutput(
            prior_logits=embedding @ params["policy"], value=embedding[:, 1], embedding=embedding
        )
        output = mctx.muzero_policy(params, key, root, recurrent, num_simulations=64)
        return output.action, output.action_weights, output.search_tree.node_values

    embedding = jax.random.normal(jax.random.key(3), (trees, width))
    return functools.partial(jax.jit(transform(search)), params, jax.random.key(4), embedding)


def pgx_go(transform: Transform) -> Run:
    """pgx's 9 by 9 Go with `auto_reset`, 256 games of 128 random moves"""
    import pgx
    from pgx.experimental import act_randomly, auto_reset

    env, games = pgx.make("go_9x9"), 256
    step = jax.vmap(auto_reset(env.step, env.init))

    def move(state: Any, key: Array) -> tuple[Any, Array]:
        first, second = jax.random.split(key)
        action = act_randomly(first, state.legal_action_mask)
        state = step(state, action, jax.random.split(second, games))
        return state, state.rewards

    def play(state: Any, key: Array) -> Any:
        return jax.lax.scan(move, state, jax.random.split(key, 128))

    state = jax.jit(jax.vmap(env.init))(jax.random.split(jax.random.key(0), games))
    return functools.partial(jax.jit(transform(play)), state, jax.random.key(1))


def jumanji_snake(transform: Transform) -> Run:
    """Jumanji's Snake with `AutoResetWrapper`, 256 games of 128 random moves"""
    import jumanji
    from jumanji.wrappers import AutoResetWrapper

    env = AutoResetWrapper(jumanji.make("Snake-v1"))

    def move(state: Any, key: Array) -> tuple[Any, Array]:
        state, timestep = env.step(state, jax.random.randint(key, (), 0, 4))
        return state, timestep.reward

    def play(key: Array) -> Any:
        state, _ = env.reset(key)
        return jax.lax.scan(move, state, jax.random.split(key, 128))

    keys = jax.random.split(jax.random.PRNGKey(0), 256)
    return functools.partial(jax.jit(transform(jax.vmap(play))), keys)


def xminigrid_rooms(transform: Transform) -> Run:
    """XLand-MiniGrid's four rooms with `GymAutoResetWrapper`, 256 games of 128 random moves"""
    import xminigrid
    from xminigrid.wrappers import GymAutoResetWrapper

    env, params = xminigrid.make("MiniGrid-FourRooms")
    env = GymAutoResetWrapper(env)

    def move(timestep: Any, key: Array) -> tuple[Any, Array]:
        action = jax.random.randint(key, (), 0, env.num_actions(params))
        timestep = env.step(params, timestep, action)
        return timestep, timestep.reward

    def play(key: Array) -> Any:
        return jax.lax.scan(move, env.reset(params, key), jax.random.split(key, 128))

    keys = jax.random.split(jax.random.key(0), 256)
    return functools.partial(jax.jit(transform(jax.vmap(play))), keys)
