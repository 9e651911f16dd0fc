"""The options of Megatron-LM's parser, and the model that it builds and saves for a command line."""

import argparse
import dataclasses
import shlex
from unittest import mock

import torch

from tests.consumers import ranks
from tests.consumers.megatron_cpu import shims, trainer
from tests.consumers.megatron_cpu.trainer import argument_utils, arguments, checkpointing

# isort: split
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.heterogeneous.heterogeneous_config import HeterogeneousTransformerConfig
from megatron.training.models.gpt import GPTModelConfig, default_layer_spec

PARSER = arguments.add_megatron_arguments(argparse.ArgumentParser(add_help=False, allow_abbrev=False))


def options():
    """For each key of the args: its group in the help, its default, its choices and its flags.

    `switches` are the flags that take no value and change the default. `flag` is the one that takes a value.
    """
    found = {}
    for group in PARSER._action_groups:
        for action in group._group_actions:
            default = PARSER.get_default(action.dest)
            option = {"group": group.title, "default": _plain(default), "switches": [], "flag": None}
            option = found.setdefault(action.dest, option)
            if action.nargs != 0:
                option["flag"], option["type"] = action.option_strings[0], getattr(action.type, "__name__", "")
                option["choices"] = [_plain(choice) for choice in action.choices or ()]
            elif isinstance(action, argparse.BooleanOptionalAction):
                option["switches"].append(action.option_strings[bool(default)])
            elif action.const != default:
                option["switches"].append(action.option_strings[0])
    return found


def _plain(value):
    return value if value is None or type(value) in (bool, int, float, str) else getattr(value, "name", str(value))


def config_fields():
    """The fields of the config classes that a GPT model is built from, which are the keys of run_config.yaml."""
    classes = GPTModelConfig, MLATransformerConfig, HeterogeneousTransformerConfig
    return sorted({field.name for config in classes for field in dataclasses.fields(config)})


def read_by_the_model_config(folder, flags):
    """The keys of the args that Megatron looks at while it makes the model's config for these flags."""
    asked = set()

    class Watched(argparse.Namespace):
        def __getattribute__(self, key):
            asked.add(key)
            return super().__getattribute__(key)

    def on_rank():
        argument_utils.gpt_config_from_args(Watched(**vars(trainer._parse(folder, "", False))))
        return asked

    _write_flags(folder, flags)
    return ranks.run(1, on_rank)[0]


def save(folder, flags, ids):
    """Builds the model for these flags, saves it in `folder`, and returns its logits.

    A tensor's values depend only on its name and shape.
    """

    @torch.no_grad()
    def on_rank():
        with mock.patch.object(trainer, "ON_A_CPU", ""):  # the caller gives them, so as to flip each
            chunks = trainer._start(folder, f"--save {folder} --save-interval 1 --no-save-optim --no-save-rng")
        trainer._randomise(chunks)
        checkpointing.save_checkpoint(7, chunks, None, None, 0)
        chunks[0].register_forward_hook(lambda module, inputs, logits: logits.float())  # numpy has no bf16
        return shims.forward(chunks, ids)

    _write_flags(folder, flags)
    try:
        return ranks.run(1, on_rank)[0]
    finally:
        (folder / "megatron_flags.sh").unlink()


def usual_layers(config):
    """A layer spec for --spec."""
    return default_layer_spec(config, None)


def _write_flags(folder, flags):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "megatron_flags.sh").write_text(f"MEGATRON_FLAGS=({shlex.join(flags.split())})")
