"""Everyday Flax and Optax steps, written without stateops, and the types of their arguments."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jax import Array


class Network(nn.Module):
    layers: int
    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(self.layers):
            x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Dense(self.width)(x)))
        return x


def training(optimizer: Any, layers: int = 2, width: int = 256) -> tuple[Any, Any, Any]:
    """An ordinary Flax and Optax step with a moving average, and the types of its arguments."""
    model = Network(layers, width)

    def create(x: Array) -> Any:
        state = model.init(jax.random.key(0), x)
        return state | {"optimizer": optimizer.init(state["params"]), "average": state["params"]}

    def train(state: Any, x: Array) -> tuple[Any, Array]:
        def loss_of(params: Any) -> tuple[Array, Any]:
            variables = {"params": params, "batch_stats": state["batch_stats"]}
            y, new = model.apply(variables, x, mutable="batch_stats")
            return jnp.mean((y - x) ** 2), new

        (loss, new), gradients = jax.value_and_grad(loss_of, has_aux=True)(state["params"])
        updates, moments = optimizer.update(gradients, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        average = optax.incremental_update(params, state["average"], 0.01)
        return new | {"params": params, "optimizer": moments, "average": average}, loss

    x = jax.ShapeDtypeStruct((8, width), jnp.float32)
    return train, jax.eval_shape(create, x), x


class Block(nn.Module):
    decode: bool

    @nn.compact
    def __call__(self, x: Array, _: None) -> tuple[Array, None]:
        x = x + nn.MultiHeadDotProductAttention(2, decode=self.decode)(nn.LayerNorm()(x))
        return x + nn.Dense(x.shape[-1])(nn.gelu(x)), None


class Transformer(nn.Module):
    width: int
    scanned: bool = False
    decode: bool = False

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        embed = nn.Embed(4 * self.width, self.width)
        stack = nn.scan(Block, {"params": 0, "cache": 0}, split_rngs={"params": True}, length=3)
        return embed.attend((stack if self.scanned else Block)(self.decode)(embed(tokens), None)[0])


def language_training(model: Transformer, optimizer: Any) -> tuple[Any, Any, Any]:
    """A step on a `TrainState`."""

    def create(tokens: Array) -> TrainState:
        params = model.init(jax.random.key(0), tokens)
        return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    def train(state: TrainState, tokens: Array) -> tuple[TrainState, Array]:
        def loss_of(params: Any) -> Array:
            logits = state.apply_fn(params, tokens)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

        loss, gradients = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=gradients), loss

    tokens = jax.ShapeDtypeStruct((4, 8), jnp.int32)
    return train, jax.eval_shape(create, tokens), tokens


def decoding(model: Transformer, slots: int, capacity: int) -> tuple[Any, Any, Any]:
    """A step on Flax's own cache, with the parameters in the state."""

    def decode(variables: Any, tokens: Array) -> tuple[Any, Array]:
        logits, new = model.apply(variables, tokens, mutable="cache")
        return variables | new, logits.argmax(-1)

    whole, one = (jax.ShapeDtypeStruct((slots, n), jnp.int32) for n in (capacity, 1))
    return decode, jax.eval_shape(model.init, jax.random.key(0), whole), one
