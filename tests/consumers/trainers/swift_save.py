"""ms-swift's own parser, trainer and saver, over mcore-bridge's model."""

# ruff: noqa: E402

import importlib
import sys
from unittest import mock

from tests.consumers.trainers import cpu  # isort: skip

cpu.without("datasets", "torch.utils.tensorboard", "matplotlib", "modelscope")
importlib.import_module("modelscope.utils.logger").get_logger = mock.MagicMock
importlib.import_module("modelscope.hub.utils.utils").get_cache_dir = lambda: "cache"
sys.modules["mcore_bridge.model.modules.kernels.qsa_block_sparse_attn"] = mock.MagicMock()  # it needs triton

import torch
from swift.megatron.pipelines.train.sft import MegatronSft
from swift.megatron.trainers import base
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.consumers import ranks
from tests.consumers.megatron_cpu import shims
from tests.consumers.megatron_cpu.trainer import allow_training

FLAGS = """--dataset unused.jsonl --template default --add_version false --check_model false
--train_iters 100 --lr_warmup_iters 10 --micro_batch_size 1 --global_batch_size 2 --clip_grad 0
--use_cpu_initialization true --gradient_accumulation_fusion false --attention_backend unfused --padding_free false
--masked_softmax_fusion false --recompute_granularity none"""

cpu.replace_cuda()
allow_training()
base.warmup_jit_function = lambda *a: None
base.megatron_callbacks_map["tensorboard"] = mock.MagicMock()  # the only report that is on by default


def save(flags, step, ids=None, world=1):
    """Saves after one step of Adam, and returns what the model computes from any `ids`.

    Warm-up begins at a rate of 0, so that step fills the moments and moves no weight.
    """

    def on_rank():
        trainer = _trainer(flags)
        for parameter in trainer.wrapped_models[0].parameters():
            if parameter.requires_grad:
                parameter.main_grad.copy_(parameter.detach())
        trainer.optimizer.step()
        trainer.state.iteration = step
        ROPE_INIT_FUNCTIONS.pop("default")  # mcore-bridge puts its own there, which transformers cannot call
        trainer.save_checkpoint()
        return None if ids is None else _forward(trainer, ids)

    return ranks.run(world, on_rank)[-1]


def logits(flags, ids):
    """The iteration that the trainer starts at, and what its model computes, after a load over NaNs."""

    def on_rank():
        load = base.load_mcore_checkpoint

        def load_over_nans(args, chunks, *rest, **options):
            shims.poison(chunks)
            return load(args, chunks, *rest, **options)

        base.load_mcore_checkpoint = load_over_nans
        trainer = _trainer(flags)
        return trainer.state.iteration, _forward(trainer, ids)

    return ranks.run(1, on_rank)[0]


@torch.no_grad()
def _forward(trainer, ids):
    return shims.forward([chunk.float() for chunk in trainer.unwrapped_models], ids)


def _trainer(flags):
    return MegatronSft(f"{FLAGS} {flags}".split()).prepare_trainer()
