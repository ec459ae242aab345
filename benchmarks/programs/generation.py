"""Greedy decoding by a small GPT-2, whose cache has 512 rows."""

import functools
import os
from typing import Any

import jax
import numpy as np
from jax import Array

from programs.driver import Run, Transform

BATCH, PROMPT, ROWS = 4, 16, 512
LAYERS, HEADS, WIDTH, VOCABULARY = 2, 4, 256, 1024


def _prompts() -> np.ndarray:
    return np.random.default_rng(0).integers(1, VOCABULARY, (BATCH, PROMPT), np.int32)


def transformers_gpt2(transform: Transform) -> Run:
    """transformers' Flax GPT-2, `generate` with 512 rows"""
    from transformers import FlaxGPT2LMHeadModel, GPT2Config

    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=ROWS,
        n_embd=WIDTH,
        n_layer=LAYERS,
        n_head=HEADS,
        initializer_range=0.1,  # with smaller weights, it would repeat one token
        eos_token_id=VOCABULARY,  # so it never stops early
    )
    model = FlaxGPT2LMHeadModel(config, seed=0)

    def generate(params: Any, prompts: Array) -> Array:
        return model.generate(prompts, params=params, max_length=ROWS, pad_token_id=0).sequences

    return functools.partial(jax.jit(transform(generate)), model.params, _prompts())


def keras_hub_gpt2(transform: Transform) -> Run:
    """keras-hub's GPT-2, `generate` with 512 rows"""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.GPT2Backbone(
        vocabulary_size=VOCABULARY,
        num_layers=LAYERS,
        num_heads=HEADS,
        hidden_dim=WIDTH,
        intermediate_dim=4 * WIDTH,
        max_sequence_length=ROWS,
    )
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    model.compile(sampler="greedy")
    tokens = np.pad(_prompts(), [(0, 0), (0, ROWS - PROMPT)])
    prompts = {"token_ids": tokens, "padding_mask": tokens != 0}
    return functools.partial(transform(model.generate), prompts, stop_token_ids=None)
