"""Reads a Hugging Face model folder with the loaders of `transformers`, which need no PyTorch.

A folder gives the tokens that `transformers` does, or a `ValueError` that names the cause.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is missing

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
# The options of `generate` that change its greedy tokens, each with the value that doesn't.
_PLAIN_GREEDY = {
    "bad_words_ids": None,
    "begin_suppress_tokens": [],
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "repetition_penalty": 1,
    "sequence_bias": None,
    "stop_strings": None,
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}


class Weights:
    """The tensors of a checkpoint, by name."""

    def __init__(self, tensors: Mapping[str, np.ndarray], prefix: str) -> None:
        # A checkpoint of the model without its head has no prefix.
        self._tensors = {name.removeprefix(prefix): x for name, x in tensors.items()}

    def get(self, name: str, *shape: int | None) -> np.ndarray:
        """A tensor in float32. An axis of `shape` that is `None` may have any size."""
        if name not in self._tensors:
            raise ValueError(f"The checkpoint has no {name}, which config.json calls for.")
        tensor = self._tensors[name]
        if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize < 2:
            raise ValueError(f"This example needs unquantised weights; {name} is {tensor.dtype}.")
        pairs = zip(shape, tensor.shape, strict=False)
        if tensor.ndim != len(shape) or any(size not in (None, found) for size, found in pairs):
            raise ValueError(f"{name} has shape {tensor.shape}, but config.json calls for {shape}.")
        return np.asarray(tensor, np.float32)

    def embedding_and_head(
        self, embedding: str, shape: tuple[int, int], tied: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The table named `embedding`, and the head. If they are `tied`, one may stand for both."""
        names = [embedding, "lm_head.weight"]
        stored = [name for name in names if name in self._tensors]
        if tied and len(stored) == 1:
            table = self.get(stored[0], *shape)
            return table, table
        return self.get(names[0], *shape), self.get(names[1], *shape)


class ModelFolder:
    """The folder `name` or, if there is none, that model on the hub."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._path = self._fetch(_TEXT_FILES)

    def config(self, model_type: str) -> dict[str, Any]:
        """The configuration, in the names and with the defaults of today's `transformers`."""
        from transformers import AutoConfig

        self._require_file("config.json")
        if (self._path / "adapter_config.json").is_file():
            raise ValueError("This example needs a LoRA adapter to be merged into the weights.")
        with self.reading("config.json"):
            config = AutoConfig.from_pretrained(self._path, trust_remote_code=False).to_dict()
        require(config, model_type=model_type, quantization_config=None, transformers_weights=None)
        require(config, is_causal=True, sliding_window=None, attention_chunk_size=None)
        return config

    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens that end an answer. Refuses options that would change greedy decoding."""
        from transformers import GenerationConfig

        file = self._require_file("generation_config.json", "config.json")
        with self.reading(file):
            options = GenerationConfig.from_pretrained(self._path, config_file_name=file)
        for name, plain in _PLAIN_GREEDY.items():
            if (value := getattr(options, name, None)) not in (None, plain):
                raise ValueError(
                    f"This example needs plain greedy decoding, but {file} has {name}={value!r}. "
                    "Remove that option to decode without it."
                )
        if options.eos_token_id is None:
            return ()
        tokens = np.ravel(options.eos_token_id).tolist()
        if not all(isinstance(token, int) for token in tokens):
            raise ValueError(f"eos_token_id in {file} must hold integers; got {tokens}.")
        return tuple(tokens)

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer

        # With no vocabulary, `transformers` would make an empty tokenizer.
        self._require_file("tokenizer.json", "vocab.json", "tokenizer.model")
        with self.reading("the tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self._path, trust_remote_code=False)
            tokenizer.encode("a")  # some of its options aren't read until then
        return tokenizer

    def tensors(self) -> dict[str, np.ndarray]:
        """All the tensors, from one safetensors file or from its shards."""
        from safetensors.flax import load_file

        self._fetch(["model*.safetensors"])
        files = [self._require_file("model.safetensors", "model.safetensors.index.json")]
        if files[0].endswith(".json"):
            with self.reading(files[0]):
                index = json.loads((self._path / files[0]).read_bytes())
                files = sorted(set(index["weight_map"].values()))
        tensors = {}
        for file in files:
            with self.reading(file):
                tensors |= {name: np.asarray(x) for name, x in load_file(self._path / file).items()}
        return tensors

    @contextlib.contextmanager
    def reading(self, part: str) -> Iterator[None]:
        """Names `part` in any error. The loaders raise many types, `Exception` itself included."""
        try:
            yield
        except Exception as error:
            raise ValueError(
                f"Can't use {part} of {self._name}. {type(error).__name__}: {error}"
            ) from error

    def _fetch(self, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        if Path(self._name).is_dir():
            return Path(self._name)
        return Path(snapshot_download(self._name, allow_patterns=patterns, ignore_patterns="*/*"))

    def _require_file(self, *names: str) -> str:
        """The first of `names` that the folder has."""
        for name in names:
            if (self._path / name).is_file():
                return name
        raise ValueError(f"{self._name} has no {' or '.join(names)}.")


def require(config: Mapping[str, Any], **assumed: object) -> None:
    """Refuses a configuration with an option that the model has no switch for."""
    for name, value in assumed.items():
        if config.get(name, value) != value:
            raise ValueError(
                f"This example needs {name}={value!r}; the model has {config[name]!r}."
            )
