"""Megatron-Bridge's own import, export and loader."""

import dataclasses
import enum
import functools

from tests.consumers.bridge import cpu  # isort: skip

import torch
import transformers
from megatron.bridge import AutoBridge
from megatron.bridge.training import checkpointing, model_load_save
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu
from megatron.core.utils import unwrap_model

from tests.consumers import ranks
from tests.consumers.megatron_cpu import shims, strictness, trainer


class KimiConfig(transformers.DeepseekV3Config):
    """Stands in for Kimi K2's remote code, which is DeepSeek's under another model_type."""

    model_type = "kimi_k2"


transformers.AutoConfig.register("kimi_k2", KimiConfig)


def import_ckpt(source, checkpoint):
    _on_one_rank(lambda: AutoBridge.import_ckpt(source, checkpoint))


def export_ckpt(source, checkpoint, folder):
    """`source` gives the config and the names of the shards."""
    _on_one_rank(lambda: AutoBridge.from_hf_pretrained(source).export_ckpt(checkpoint, folder, False, strict=True))


def settings(iteration):
    """Every field of the model's config as Bridge loads and completes it, as plain values."""
    config, _ = model_load_save.load_model_config(str(iteration))
    if hasattr(config, "finalize"):
        config.finalize()
    fields = _fields(config)
    inner = _fields(config.transformer) if fields.pop("transformer", None) else {}
    return {"class": type(config).__name__} | inner | fields


def tokens_of(iteration, text):
    return model_load_save.load_tokenizer(str(iteration)).tokenize(text)


def logits(iteration, ids, world, **images):
    """The checkpoint builds the model, at its own layout, and the load must fill all of it and leave nothing unused."""

    @torch.no_grad()
    def on_rank():
        config, args = model_load_save.load_model_config(str(iteration))
        cpu.start(config)
        if args:  # it is a checkpoint without a run config, whose args name no tokenizer
            args.tokenizer_type = "NullTokenizer"
        load = checkpointing._load_model_weights_from_checkpoint

        def load_over_nans(path, chunks, **options):
            shims.poison(chunks)
            return load(path, chunks, **options)

        checkpointing._load_model_weights_from_checkpoint = load_over_nans
        chunks = model_load_save.build_and_load_model(str(iteration), config, "gpt", args, use_cpu_init=True)
        chunks = unwrap_model(chunks)
        stored = set(dist_checkpointing.load_tensors_metadata(str(iteration)))
        strictness.require_none([], strictness.unused(stored, trainer.keys_of_all_ranks(chunks), strictness.NORM_KEYS))
        return shims.forward(chunks, ids, **images)

    return [result for result in ranks.run(world, on_rank) if result is not None]


def _on_one_rank(function):
    @torch.no_grad()
    def on_rank():
        mpu.initialize_model_parallel()
        function()

    ranks.run(1, on_rank)


def _fields(config):
    return {field.name: _plain(getattr(config, field.name, None)) for field in dataclasses.fields(config)}


def _plain(value):
    if isinstance(value, functools.partial):
        return _plain(value.func), value.keywords
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, transformers.PretrainedConfig):
        return {key: item for key, item in value.to_dict().items() if key != "dtype"}  # Bridge sets that as it builds
    if callable(value):
        return value.__qualname__
    return str(value) if isinstance(value, torch.dtype | enum.Enum) or dataclasses.is_dataclass(value) else value
