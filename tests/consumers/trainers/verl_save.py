"""verl's own engines and the saving step of its PPO trainer, with no Ray between them."""

# ruff: noqa: E402

from types import SimpleNamespace
from unittest import mock

from tests.consumers.trainers import cpu  # isort: skip
from tests.consumers.bridge.cpu import WITHOUT_KERNELS  # isort: skip

cpu.without("transfer_queue", "torchdata", "uvicorn", "fastapi")
# verl takes this for a class, and in megatron-core 0.21 it is a function. No model here uses FSDP.
mock.patch("megatron.core.distributed.fsdp.mcore_fsdp_adapter.FullyShardedDataParallel", mock.Mock).start()

import torch
from megatron.core.utils import unwrap_model
from omegaconf import OmegaConf
from verl.trainer.config import CheckpointConfig
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.workers.config import HFModelConfig, McoreEngineConfig, McoreOptimizerConfig
from verl.workers.engine.megatron import transformer_impl

from tests.consumers import ranks
from tests.consumers.megatron_cpu import shims
from tests.consumers.megatron_cpu.trainer import allow_training

cpu.replace_cuda()
allow_training()


def save(base, run, step, ids, contents, start=None, tp=1, pp=1):
    """Saves an actor and a critic, and returns the critic's values.

    `start` turns on use_dist_checkpointing, and is then loaded in place of `base`.
    """

    def engine(kind, model_type):
        model = HFModelConfig(path=base)
        model.model_type = model_type
        settings = McoreEngineConfig(
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            use_dist_checkpointing=bool(start),
            dist_checkpointing_path=start,
            override_transformer_config=dict(WITHOUT_KERNELS),
        )
        optimizer = McoreOptimizerConfig(lr=1e-3, total_training_steps=100)
        made = kind(model, settings, optimizer, CheckpointConfig(save_contents=list(contents)))
        made.initialize()
        return made

    def on_rank():
        config = {"default_local_dir": run, "default_hdfs_dir": None}
        trainer = SimpleNamespace(
            config=OmegaConf.create({"trainer": config, "data": {}, "actor_rollout_ref": {"actor": {}}}),
            actor_rollout_wg=engine(transformer_impl.MegatronEngineWithLMHead, "language_model"),
            critic_wg=engine(transformer_impl.MegatronEngineWithValueHead, "value_model"),
            train_dataloader=SimpleNamespace(state_dict=dict),
            checkpoint_callback=mock.Mock(),
            global_steps=step,
            use_critic=True,
            trainer_mode="sync",
        )
        PPOTrainer._save_checkpoint(trainer)
        with torch.no_grad():
            return shims.forward([chunk.float() for chunk in unwrap_model(trainer.critic_wg.module)], ids)

    return ranks.run(tp * pp, on_rank)[-1]
