"""Megatron-Bridge's own optimizer, saver and training load.

The stand-in modules have no backward pass across ranks, so each gradient is a function of its weight.
"""

from tests.consumers.bridge import cpu  # isort: skip

import torch
from megatron.bridge.models.model_provider import ModelProviderMixin, build_distributed_models
from megatron.bridge.training import checkpointing, config, model_load_save, optim
from megatron.bridge.training.state import GlobalState
from megatron.core import tensor_parallel
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
from megatron.core.process_groups_config import ProcessGroupCollection

from tests.consumers import ranks
from tests.consumers.megatron_cpu import shims, strictness, trainer

BATCH = 4


def train(checkpoint, world, steps, save=None, save_after=None, **settings):
    """The state after loading and after each step, in a form that does not depend on the layout.

    The model and the layout are those of the checkpoint's run config. `settings` are CheckpointConfig's.
    """

    def on_rank():
        trainer.allow_training()
        state = _state(checkpoint, save, settings)
        chunks = _build(state.cfg)
        shims.poison(chunks)
        optimizer, scheduler = optim.setup_optimizer(state.cfg.optimizer, state.cfg.scheduler, chunks)
        checkpointing.load_checkpoint(state, chunks, optimizer, scheduler)
        snapshots = [_snapshot(state, chunks, optimizer, scheduler)]
        for step in range(1, steps + 1):
            _step(state.train_state, chunks, optimizer, scheduler)
            snapshots.append(_snapshot(state, chunks, optimizer, scheduler))
            if step == save_after:
                operations = state.train_state.floating_point_operations_so_far
                checkpointing.save_checkpoint(state, chunks, optimizer, scheduler, operations)
        return snapshots

    return [trainer.merge(by_rank) for by_rank in zip(*ranks.run(world, on_rank), strict=True)]


def _state(checkpoint, save, settings):
    model, _ = model_load_save.load_model_config(str(strictness.iteration_folder(checkpoint)))
    cpu.start(model)
    model.perform_initialization = False
    model.finalize()
    tensor_parallel.get_cuda_rng_tracker().set_states({"model-parallel-rng": torch.cuda.get_rng_state()})
    init_num_microbatches_calculator(0, global_batch_size=BATCH, micro_batch_size=1, data_parallel_size=1)
    optimizer = config.OptimizerConfig(
        lr=1e-2, min_lr=1e-3, clip_grad=0.0, use_distributed_optimizer=True, bf16=True, params_dtype=torch.bfloat16
    )
    scheduler = config.SchedulerConfig(lr_decay_style="cosine", start_weight_decay=0.1, end_weight_decay=0.1)
    scheduler.lr_warmup_steps, scheduler.lr_decay_steps, scheduler.wd_incr_steps = 0, 20 * BATCH, 20 * BATCH
    ddp = config.DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    optimizer.finalize()
    ddp.finalize()
    state = GlobalState()
    state.cfg = config.ConfigContainer(
        model=model,
        train=config.TrainingConfig(global_batch_size=BATCH, micro_batch_size=1, train_iters=20),
        optimizer=optimizer,
        ddp=ddp,
        scheduler=scheduler,
        dataset=None,
        logger=config.LoggerConfig(),
        tokenizer=None,
        checkpoint=config.CheckpointConfig(save=save and str(save), async_save=False, **settings),
    )
    return state


def _build(container):
    model, groups = container.model, ProcessGroupCollection.use_mpu_process_groups()
    if isinstance(model, ModelProviderMixin):
        return model.provide_distributed_model(container.ddp, use_cpu_initialization=True, pg_collection=groups)
    return build_distributed_models(model, groups, ddp_config=container.ddp)


def _step(progress, chunks, optimizer, scheduler):
    for chunk in chunks:
        for parameter in chunk.parameters():
            parameter.main_grad.copy_(parameter.detach().float() * (progress.step - 1.5))
    optimizer.step()
    scheduler.step(BATCH)
    progress.step += 1
    progress.consumed_train_samples += BATCH
    progress.floating_point_operations_so_far += 1e9


def _snapshot(state, chunks, optimizer, scheduler):
    progress = state.train_state
    counters = {
        "iteration": progress.step,
        "consumed_samples": progress.consumed_train_samples,
        "operations": progress.floating_point_operations_so_far,
    }
    return trainer.snapshot_with(counters, chunks, optimizer, scheduler)
