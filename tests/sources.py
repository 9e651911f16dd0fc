"""Tokenizers and Megatron runs for the tests of tokens and side files."""

import json

import tokenizers
import torch
import transformers

import streamconv
from tests.models import tiny

CHAT = [{"role": "user", "content": "w5"}]


def save_tokenizer(folder, words=101, added=(), template=None, in_config=False, **special):
    """A tokenizer of the words w0, w1 and so on. Its template is a file, or is `in_config` as in older releases."""
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(words)}, "w0"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, chat_template=template, **special)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    if in_config:
        (folder / "chat_template.jinja").unlink()
        edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def chat(folder):
    return load_tokenizer(folder).apply_chat_template(CHAT, tokenize=False)


def save_run(folder, **args):
    """A run of the tiny Llama with no config: 101 tokens by its args, and 128 rows that are all trained."""
    streamconv.convert(tiny("llama").path, folder, to="megatron")
    for path in [path for path in folder.iterdir() if path.is_file()]:
        path.unlink()
    (folder / "release").rename(step := folder / "iter_0000010")
    (folder / "latest_checkpointed_iteration.txt").write_text("10")
    state = torch.load(path := step / "mp_rank_00/model_optim_rng.pt", weights_only=False)
    vars(state["args"]).update(args)
    generator = torch.Generator().manual_seed(0)
    for name in "embedding.word_embeddings.weight", "output_layer.weight":
        state["model"][name][101:].normal_(0, 0.2, generator=generator)
    torch.save(state | {"iteration": 10}, path)
    return folder


def rows_of(run):
    path = run / "iter_0000010/mp_rank_00/model_optim_rng.pt"
    return torch.load(path, weights_only=False)["model"]["embedding.word_embeddings.weight"]


def notes_of(result):
    return "\n".join(result.summary.notes)
