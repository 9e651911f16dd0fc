"""NeMo 2's own import of a Llama, and a step of its Lightning trainer with the save that follows."""

# ruff: noqa: E402

import sys
from unittest import mock

# The stand-ins import this, and megatron-core 0.15 does not have it.
sys.modules["megatron.core.models.gpt.experimental_attention_variant_module_specs"] = mock.MagicMock()

from tests.consumers.trainers import cpu  # isort: skip

cpu.without(
    "datasets",
    "wandb",
    "modelopt",
    "nv_one_logger",
    "webdataset",
    "megatron.energon",
    "onnx",
    "wget",
    "tensorstore",
    "toml",
)
cpu.without("paramiko", "fabric", "invoke", "torchx", "leptonai")  # nemo-run's launchers
cpu.without("megatron.core.dist_checkpointing.strategies.tensorstore")
sys.modules["nemo.lightning.one_logger_callback"] = mock.MagicMock()  # telemetry
mock.patch("nemo.utils.te_utils.te_version", lambda: (2, 0)).start()

import torch
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer
from nemo import lightning
from nemo.collections.llm.gpt.model import llama
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.consumers import ranks
from tests.consumers.megatron_cpu import te_modules

cpu.replace_cuda()
mock.patch("modelopt.torch.opt.ModeloptStateManager.is_converted", lambda model: False).start()
mock.patch("modelopt.torch.opt.plugins.restore_sharded_modelopt_state").start()
mock.patch("nemo.lightning.io.pl._fix_tensors_device", lambda state: state).start()
mock.patch("nemo.lightning.nemo_logger.lcp", mock.Mock(LocalCheckpointCallback=mock.Mock)).start()
tensor = torch.tensor
torch.tensor = lambda *a, pin_memory=False, **k: tensor(*a, **k)
llama.teardown = lambda *a: None  # it would end the process group
# megatron-core 0.15 gives the size under its older name.
sys.modules["transformer_engine.pytorch"].RMSNorm = lambda hidden_size, **k: te_modules.RMSNorm(hidden_size, **k)


def import_ckpt(source, checkpoint):
    def on_rank():
        parallel_state.initialize_model_parallel()
        llama.HFLlamaImporter(source).apply(checkpoint)

    ranks.run(1, on_rank)


def train(source, imported, run):
    """One step at a rate of 0, which fills Adam's moments and moves no weight."""

    def on_rank():
        parallel_state.initialize_model_parallel()
        type_of = torch.Tensor.type  # the optimizer sorts parameters by the type names of CUDA tensors
        torch.nn.Parameter.type = lambda self: type_of(self).replace("torch.", "torch.cuda.")
        distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_APEX_OPTIMIZER = True
        register_optimizer_step_post_hook(_count_steps_by_group)
        importer = llama.HFLlamaImporter(source)
        config = importer.config
        config.use_cpu_initialization, config.seq_length = True, 8
        config.gradient_accumulation_fusion = config.apply_rope_fusion = config.cross_entropy_loss_fusion = False
        adam = OptimizerConfig(lr=0.0, clip_grad=0.0, bf16=True, use_distributed_optimizer=True)
        model = llama.LlamaModel(config, lightning.MegatronOptimizerModule(adam), importer.tokenizer)
        strategy = lightning.MegatronStrategy(
            restore_config=lightning.RestoreConfig(path=imported),
            ckpt_async_save=False,
            ckpt_load_strictness=False,  # the stand-in for attention has an _extra_state, and the import has none
        )
        saver = lightning.ModelCheckpoint(
            every_n_train_steps=1, save_top_k=0, always_save_context=True, save_optim_on_train_end=True
        )
        trainer = lightning.Trainer(
            devices=1, accelerator="cpu", strategy=strategy, max_steps=1, logger=False, callbacks=[saver]
        )
        lightning.NeMoLogger("run", log_dir=run, use_datetime_version=False, ckpt=saver).setup(trainer)
        ids = torch.arange(8)
        sample = {"tokens": ids, "labels": ids + 1, "position_ids": ids, "loss_mask": torch.ones(8)}
        strategy.data_sampler = lightning.MegatronDataSampler(8, 1, 1)  # as an argument, it could not be saved
        trainer.fit(model, torch.utils.data.DataLoader([sample] * 4))

    ranks.run(1, on_rank)


def _count_steps_by_group(optimizer, *_):
    """As the CUDA-only FusedAdam does. Megatron cannot save a step for each parameter."""
    if isinstance(optimizer, torch.optim.Adam):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                group["step"] = int(optimizer.state[parameter].pop("step"))
