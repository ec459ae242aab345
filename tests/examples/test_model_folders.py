"""Folders in the forms that people have: each gives the tokens of `transformers`, or is refused."""

import json
import re
import sys

import chat
import gpt2
import pytest
import serving

pytestmark = [pytest.mark.transformers, pytest.mark.usefixtures("quick_compiles")]

TEXT, LIMIT = "the cat sat on the mat", 12
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}bot:{% endif %}"
)
SIZES = {"vocab_size": 288, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.3}
LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}
CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer_config.json"


class Folder:
    """A small random model as `transformers` saves it, and edits that give it other forms."""

    def __init__(self, path, example, tokenizer):
        self.path, self.example = path, example
        tokenizer.save_pretrained(path)
        self.save()

    def save(self, dtype="float32", headless=False, shard="1GB", **options):
        import torch
        import transformers

        if self.example is chat:
            config = transformers.LlamaConfig(**SIZES | LLAMA | options)
        else:
            config = transformers.GPT2Config(**SIZES | GPT2 | options)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        with torch.no_grad():  # or a bias or a norm that was left out would go unnoticed
            for x in model.parameters():
                x += 0.2 * torch.randn_like(x)
        (self.path / "model.safetensors").unlink(missing_ok=True)
        model = model.base_model if headless else model
        model.to(getattr(torch, dtype)).save_pretrained(self.path, max_shard_size=shard)
        return self

    def edit(self, file, *dropped, **changed):
        path = self.path / file
        fields = json.loads(path.read_text()) if path.exists() else {}
        fields = {name: value for name, value in fields.items() if name not in dropped}
        return self.write(file, json.dumps(fields | changed))

    def write(self, file, text):
        (self.path / file).write_text(text)
        return self

    def remove(self, *files):
        for file in files:
            (self.path / file).unlink()
        return self

    def tensors(self, change):
        from safetensors.torch import load_file, save_file

        path = self.path / "model.safetensors"
        tensors = {name: x.clone() for name, x in load_file(path).items()}
        save_file(change(tensors), path, {"format": "pt"})
        return self

    def ours(self):
        model, params, encode, decode = self.example.load(str(self.path))
        prompt = encode(TEXT)
        *_, request = serving.serve(model, params, model.empty_cache(1, 64), [(prompt, LIMIT)])
        return prompt, request.generated, decode(request.generated)

    def theirs(self):
        import torch
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(self.path)
        model = transformers.AutoModelForCausalLM.from_pretrained(self.path, dtype=torch.float32)
        if self.example is chat:
            turns = [{"role": "user", "content": TEXT}]
            inputs = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(TEXT, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        output = model.generate(**inputs, max_new_tokens=LIMIT, do_sample=False)
        tokens = output[0, len(prompt) :].tolist()
        return prompt, tokens, tokenizer.decode(tokens, skip_special_tokens=True)

    def stop_early(self, file):
        return self.edit(file, eos_token_id=[1, self.theirs()[1][2]])


@pytest.fixture(scope="module")
def tokenizer():
    import transformers

    blank = transformers.GPT2Tokenizer(bos_token="<s>", eos_token="</s>", unk_token="</s>")
    trained = blank.train_new_from_iterator([TEXT], 280, show_progress=False)
    trained.chat_template = TEMPLATE
    return trained


def with_old_vocabulary_files(folder):
    model = json.loads((folder.path / "tokenizer.json").read_text())["model"]
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    folder.remove("tokenizer.json").write("merges.txt", f"#version: 0.2\n{merges}")
    folder.edit("vocab.json", **model["vocab"])


def with_head(tensors, factor):
    (embedding,) = (x for name, x in tensors.items() if "wte" in name or "embed_tokens" in name)
    return tensors | {"lm_head.weight": factor * embedding}


def without(part):
    return lambda tensors: {name: x for name, x in tensors.items() if part not in name}


def old_template(folder, template=TEMPLATE):
    return folder.remove("chat_template.jinja").edit(TOKENIZER, chat_template=template)


TRUNCATION = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
PADDING = {"strategy": {"Fixed": 40}, "direction": "Right", "pad_to_multiple_of": None}
PADDING |= {"pad_id": 1, "pad_type_id": 0, "pad_token": "</s>"}
FOLLOWED = {
    "as saved": lambda f: f,
    "bfloat16": lambda f: f.save(dtype="bfloat16"),
    "float16": lambda f: f.save(dtype="float16"),
    "shards": lambda f: f.save(shard="20KB"),
    "saved without its head": lambda f: f.save(headless=True, tie_word_embeddings=True),
    "a tied head, stored too": lambda f: f.save(tie_word_embeddings=True).tensors(
        lambda x: with_head(x, 1)
    ),
    "stop tokens in generation_config.json": lambda f: f.stop_early(GENERATION),
    "stop tokens in config.json alone": lambda f: f.remove(GENERATION).stop_early(CONFIG),
    "stop tokens that generation_config.json overrides": lambda f: f.stop_early(CONFIG),
    "stop tokens that generation_config.json omits": lambda f: f.stop_early(CONFIG).edit(
        GENERATION, "eos_token_id"
    ),
    "sampling options": lambda f: f.edit(
        GENERATION, do_sample=True, temperature=0.6, top_p=0.9, repetition_penalty=1.0
    ),
    "saved truncation": lambda f: f.edit("tokenizer.json", truncation=TRUNCATION),
    "saved padding": lambda f: f.edit("tokenizer.json", padding=PADDING),
    "vocab.json and merges.txt": with_old_vocabulary_files,
    "a prefix space": lambda f: f.edit(TOKENIZER, add_prefix_space=True),
}
FOLLOWED_BY_CHAT = {
    "a head of another size": lambda f: f.save(head_dim=16),
    "a tied head": lambda f: f.save(tie_word_embeddings=True),
    "a tied head that differs": lambda f: f.edit(CONFIG, tie_word_embeddings=True),
    "a tied head, stored alone": lambda f: f.edit(CONFIG, tie_word_embeddings=True).tensors(
        without("embed_tokens")
    ),
    "rope_theta as version 4 saves it": lambda f: f.edit(
        CONFIG, "rope_parameters", rope_theta=50, rope_scaling=None
    ),
    "rope_theta as version 5 saves it": lambda f: f.edit(
        CONFIG, rope_parameters={"rope_type": "default", "rope_theta": 50}
    ),
    "the few fields of the first Llama": lambda f: f.save(num_key_value_heads=4).edit(
        CONFIG, "rope_parameters", "num_key_value_heads", "head_dim", "rms_norm_eps"
    ),
    "a template in tokenizer_config.json": old_template,
    "a list of templates": lambda f: old_template(f, [{"name": "default", "template": TEMPLATE}]),
    "a template that asks the date": lambda f: f.write(
        "chat_template.jinja", "{{ strftime_now('%Y') | length }}" + TEMPLATE
    ),
    "a special token as an object": lambda f: f.edit(
        TOKENIZER, bos_token={"__type": "AddedToken", "content": "<s>", "lstrip": False}
    ),
    "special_tokens_map.json": lambda f: f.edit(TOKENIZER, "bos_token").edit(
        "special_tokens_map.json", bos_token="<s>"
    ),
}
FOLLOWED_BY_GPT2 = {
    "n_inner": lambda f: f.save(n_inner=48),
    "a beginning token": lambda f: f.edit(TOKENIZER, add_bos_token=True),
    "the masks of old checkpoints": lambda f: f.tensors(
        lambda x: x | {"transformer.h.0.attn.bias": x["transformer.wpe.weight"] > 0}
    ),
}

# Each with what the message must say.
REFUSED = {
    "model_type='.*'; the model has 'mistral'": lambda f: f.edit(CONFIG, model_type="mistral"),
    "quantization_config": lambda f: f.edit(CONFIG, quantization_config={"quant_method": "fp8"}),
    "unquantised weights.* is int8": lambda f: f.tensors(
        lambda x: {name: (9 * y).char() for name, y in x.items()}
    ),
    "sliding_window": lambda f: f.edit(CONFIG, sliding_window=4),
    "adapter": lambda f: f.edit("adapter_config.json", peft_type="LORA"),
    "generation_config.json has repetition_penalty=1.3": lambda f: f.edit(
        GENERATION, repetition_penalty=1.3
    ),
    "config.json has num_beams=3": lambda f: f.remove(GENERATION).edit(CONFIG, num_beams=3),
    "forced_eos_token_id=0": lambda f: f.edit(GENERATION, forced_eos_token_id=0),
    "eos_token_id .* integers": lambda f: f.edit(GENERATION, eos_token_id="1"),
    "has no config.json": lambda f: f.remove(CONFIG),
    "has no tokenizer.json": lambda f: f.remove("tokenizer.json"),
    "has no model.safetensors": lambda f: f.remove("model.safetensors"),
    r"has no \w+\.1\.": lambda f: f.tensors(without(".1.")),
    r"shape \(288, 32\), but config.json calls for \(300": lambda f: f.edit(CONFIG, vocab_size=300),
    "Can't use config.json": lambda f: f.write(CONFIG, "{"),
    "Can't use generation_config.json": lambda f: f.write(GENERATION, "{"),
    "Can't use the tokenizer": lambda f: f.write("tokenizer.json", "{}"),
    "Can't use the tokenizer.*'str'": lambda f: f.edit(TOKENIZER, model_max_length="9"),
    "Can't use model.safetensors": lambda f: f.write("model.safetensors", "a Git LFS pointer"),
}
REFUSED_BY_CHAT = {
    "rope_type='default'; the model has 'linear'": lambda f: f.edit(
        CONFIG, "rope_parameters", rope_scaling={"type": "linear", "factor": 2.0}
    ),
    "attention_bias": lambda f: f.save(attention_bias=True),
    "has no lm_head.weight": lambda f: f.tensors(without("lm_head")),
    "k_proj.weight has shape": lambda f: f.edit(CONFIG, "num_key_value_heads"),
    "has no chat template": lambda f: f.remove("chat_template.jinja"),
    "the chat template.*No users": lambda f: f.write(
        "chat_template.jinja", "{{ raise_exception('No users') }}"
    ),
}
REFUSED_BY_GPT2 = {
    "tie_word_embeddings": lambda f: f.save(tie_word_embeddings=False),
    "lm_head.weight to equal": lambda f: f.tensors(lambda x: with_head(x, -1)),
    "n_head is 3": lambda f: f.edit(CONFIG, n_head=3),
}


def each(for_chat, for_gpt2):
    cases = [
        pytest.param(example, name, change, id=f"{example.__name__}: {name}")
        for example, changes in ((chat, for_chat), (gpt2, for_gpt2))
        for name, change in changes.items()
    ]
    return pytest.mark.parametrize(("example", "name", "change"), cases)


@each(FOLLOWED | FOLLOWED_BY_CHAT, FOLLOWED | FOLLOWED_BY_GPT2)
def test_a_folder_gives_the_tokens_of_transformers(tmp_path, tokenizer, example, name, change):
    folder = Folder(tmp_path, example, tokenizer)
    change(folder)
    prompt, tokens, text = folder.ours()
    assert (prompt, tokens, text) == folder.theirs()
    assert len(prompt) > 5 and (len(set(tokens)) > 2 or name.startswith("stop tokens in"))


@each(REFUSED | REFUSED_BY_CHAT, REFUSED | REFUSED_BY_GPT2)
def test_the_command_refuses_a_folder_by_its_cause(
    tmp_path, tokenizer, monkeypatch, capsys, example, name, change
):
    change(Folder(tmp_path, example, tokenizer))
    monkeypatch.setattr(sys, "argv", ["example", TEXT, f"--model={tmp_path}", "--capacity=64"])
    with pytest.raises(SystemExit, match="2"):
        example.main()
    assert re.search(name, capsys.readouterr().err)
