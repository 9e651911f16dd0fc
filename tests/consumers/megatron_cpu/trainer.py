"""Megatron-LM's own argument parser, model builder, loader, saver and training step, given a flags file."""

import contextlib
import dataclasses
import importlib
import io
import math
import os
import re
import runpy
import subprocess
import sys
import zlib
from unittest import mock

import torch
import torch.distributed as dist

from tests.consumers import ranks
from tests.consumers.megatron_cpu import shims, strictness

shims.import_megatron()

from megatron.core import parallel_state as mpu  # noqa: E402
from megatron.core import tensor_parallel  # noqa: E402
from megatron.core.dist_checkpointing.dict_utils import nested_values  # noqa: E402
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory, apply_factories  # noqa: E402
from megatron.core.distributed import finalize_model_grads  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.optimizer import distrib_optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.rerun_state_machine import RerunDataIterator  # noqa: E402
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks  # noqa: E402
from megatron.core.utils import unwrap_model  # noqa: E402
from megatron.training import argument_utils, arguments, checkpointing, global_vars, training  # noqa: E402
from megatron.training.models.gpt import GPTModelBuilder  # noqa: E402
from megatron.training.models.hybrid import HybridModelBuilder, HybridModelConfig  # noqa: E402

# Each forked rank would otherwise spend a second on importing tokenizers and on parsing sources for the help text.
importlib.import_module("megatron.core.tokenizers.text")
argument_utils.ArgumentGroupFactory._get_field_docstrings = lambda self, config_class: {}

TO_BUILD_ON_A_CPU = "--use-cpu-initialization --distributed-backend gloo --no-gradient-accumulation-fusion"
ON_A_CPU = f"{TO_BUILD_ON_A_CPU} --no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion"
# In bf16, an indexer orders near ties in another way than transformers does.
ON_A_CPU += """ --gdn-kernel-backend torch --disable-mamba-mem-eff-path --dsa-indexer-weights-proj-output-dtype fp32
    --no-dsa-indexer-weights-proj-use-quantization"""
# What a run gives of its own, whatever it loads.
RUN = "--mock-data --no-one-logger --train-iters 20 --lr 1e-2 --eval-iters 0 --eval-interval 1"
RECIPE = """--global-batch-size 4 --seq-length 32 --min-lr 1e-3 --lr-decay-style cosine --lr-warmup-iters 2
    --weight-decay 0.1 --clip-grad 1.0 --hidden-dropout 0 --attention-dropout 0 --no-bias-swiglu-fusion
    --no-bias-dropout-fusion --moe-router-load-balancing-type none"""


def logits(checkpoint, ids, world, more="", use_launcher=True):
    """The flags file builds the model, and `load_checkpoint` must fill all of it and leave nothing unused."""

    @torch.no_grad()
    def on_rank():
        chunks = _start(checkpoint, more, use_launcher)
        _load_strictly(checkpoint, chunks)
        return shims.forward(chunks, ids)

    return [result for result in ranks.run(world, on_rank) if result is not None]


def predicted(checkpoint, ids):
    """What the first prediction layer hands to the head, as [batch, sequence, hidden]."""

    @torch.no_grad()
    def on_rank():
        (chunk,) = _start(checkpoint, "")
        _load_strictly(checkpoint, [chunk])
        outputs, tokens = [], torch.from_numpy(ids)
        chunk.mtp.layers[0].final_layernorm.register_forward_hook(lambda module, inputs, out: outputs.append(out))
        mask = shims.causal_mask(chunk.config, ids.shape[1])
        chunk.eval()(tokens, torch.arange(ids.shape[1]).expand(ids.shape), mask, labels=tokens)
        return outputs[0].transpose(0, 1).numpy()

    return ranks.run(1, on_rank)[0]


def accepts(checkpoint, world=1, more=""):
    """Validates the flags file with Megatron's own defaults."""

    def validate():
        _validate(checkpoint, f"{RUN} {more}", True)

    ranks.run(world, validate)


def launch(checkpoint, world, more=""):
    """Validates the flags file with Megatron's own defaults, and builds its model with as few changed as a CPU allows.

    Only Transformer Engine's stand-in gets this far, since Megatron's defaults ask for its kernels.
    """

    def build():
        with mock.patch.object(sys.modules[__name__], "ON_A_CPU", TO_BUILD_ON_A_CPU):
            _start(checkpoint, more)

    accepts(checkpoint, world, more)
    ranks.run(world, build)


def loaded_tensors(checkpoint, world):
    """What each rank's model holds after loading, by name. There must be no virtual stages."""

    @torch.no_grad()
    def on_rank():
        (chunk,) = _start(checkpoint, "")
        _load_strictly(checkpoint, [chunk])
        return {name: t.numpy() for name, t in chunk.state_dict().items() if not name.endswith("_extra_state")}

    return ranks.run(world, on_rank)


def save_random(checkpoint, folder, ids, world, more=""):
    """Saves random weights of the model that the flags file describes. Returns their logits."""

    @torch.no_grad()
    def on_rank():
        chunks = _start(checkpoint, f"--save {folder} --save-interval 1 {more}")
        _randomise(chunks)
        checkpointing.save_checkpoint(7, chunks, None, None, 0)
        return shims.forward(chunks, ids)

    return next(result for result in ranks.run(world, on_rank) if result is not None)


def train(checkpoint, world, steps, more="", save=None, save_after=None, observe=True):
    """The state before the first step and after each, in a form that does not depend on the layout."""
    snapshot = _snapshot if observe else lambda *_: ({}, [])

    def on_rank():
        allow_training()
        saving = f"--save {save} --save-interval 1000" if save else ""
        _parse(checkpoint, f"{RECIPE} {more} {saving}", True)
        run = global_vars.get_run_config()
        tensor_parallel.get_cuda_rng_tracker().set_states({"model-parallel-rng": torch.cuda.get_rng_state()})

        def provide(pre_process, post_process, vp_stage=None, **_):
            return _build(pre_process=pre_process, post_process=post_process, vp_stage=vp_stage)

        chunks, optimizer, scheduler = training.setup_model_and_optimizer(ModelType.encoder_or_decoder, provide)
        config = training.get_model_config(chunks[0])
        config.grad_scale_func, config.finalize_model_grads_func = optimizer.scale_loss, finalize_model_grads
        if run.ddp.overlap_grad_reduce:
            config.no_sync_func = [c.no_sync for c in chunks] if len(chunks) > 1 else chunks[0].no_sync
        snapshots = [snapshot(chunks, optimizer, scheduler, {})]
        for step in range(1, steps + 1):
            numbers = _step(chunks, optimizer, scheduler)
            snapshots.append(snapshot(chunks, optimizer, scheduler, numbers))
            if save_after in (step, "each"):
                checkpointing.save_checkpoint(global_vars.get_train_state().iteration, chunks, optimizer, scheduler, 0)
        return snapshots

    return [merge(by_rank) for by_rank in zip(*ranks.run(world, on_rank), strict=True)]


def edit_args(file, changes):
    state = torch.load(file, weights_only=False)
    vars(state["args"]).update(changes)
    torch.save(state, file)


def _validate(checkpoint, more, use_launcher):
    script = 'source "$0" && printf "%s\\0" "${MEGATRON_FLAGS[@]}"'
    flags = subprocess.check_output(["bash", "-c", script, checkpoint / "megatron_flags.sh"], text=True).split("\0")[
        :-1
    ]
    shims.install()
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    torch.cuda.get_device_properties = lambda *a: mock.MagicMock(major=8, minor=0)
    torch.cuda.get_rng_state = lambda *a: torch.zeros(16, dtype=torch.uint8)
    sys.argv = [os.devnull, *flags, *more.split()]
    if use_launcher and (launcher := checkpoint / "megatron_launcher.py").exists():
        sys.argv.insert(0, str(launcher))
        runpy.run_path(str(launcher), run_name="__main__")
    with contextlib.redirect_stdout(io.StringIO()):
        args = arguments.validate_args(arguments.parse_args())
        global_vars.set_global_variables(args, argument_utils.pretrain_cfg_container_from_args(args))
    return args


def _parse(checkpoint, more, use_launcher):
    args = _validate(checkpoint, f"{ON_A_CPU} {RUN} {more}", use_launcher)
    sizes = "tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model", "expert_tensor"
    options = {f"{size}_parallel_size": getattr(args, f"{size}_parallel_size") for size in sizes}
    if args.pipeline_model_parallel_layout and args.mtp_num_layers:
        options["get_embedding_ranks"] = _embedding_ranks
    mpu.initialize_model_parallel(**options)
    return args


def _embedding_ranks(pp_ranks):
    """The ranks whose copies of the embedding share their gradient. Megatron leaves it to the script to name them."""
    model = global_vars.get_run_config().model
    tied = pp_ranks[-1:] if model.share_embeddings_and_output_weights else []
    return sorted({pp_ranks[0], *tied, *get_mtp_ranks(pp_ranks, model.transformer)})


def _build(**where):
    model = global_vars.get_run_config().model
    builder = (HybridModelBuilder if isinstance(model, HybridModelConfig) else GPTModelBuilder)(model)
    if isinstance(model, HybridModelConfig) and (stage := where.get("vp_stage")) is not None:  # as training tells it
        ends = {"ignore_virtual": False, "vp_stage": stage}
        where |= {
            "pre_process": mpu.is_pipeline_first_stage(**ends),
            "post_process": mpu.is_pipeline_last_stage(**ends),
        }
    return builder.build_model(ProcessGroupCollection.use_mpu_process_groups(), **where)


def _start(checkpoint, more, use_launcher=True):
    virtual = _parse(checkpoint, more, use_launcher).virtual_pipeline_model_parallel_size
    return [_build(vp_stage=stage) for stage in (range(virtual) if virtual else [None])]


def _load_strictly(checkpoint, chunks):
    """Megatron's own `load_checkpoint`, over NaNs.

    It says nothing of a torch_dist key that no rank asks for, and if a rank's file does not fit the model it tries
    again without `strict`. So both are checked here.
    """
    missing, unused = [], []

    def record(chunk, keys):
        missing.extend(keys.missing_keys)
        unused.extend(strictness.unused(keys.unexpected_keys, chunk.state_dict(), strictness.PREDICTION_NAMES))

    for chunk in chunks:
        chunk.register_load_state_dict_post_hook(record)
    shims.poison(chunks)
    checkpointing.load_checkpoint(chunks, None, None)
    if strictness.is_torch_dist(checkpoint):
        # Megatron neither saves this one in torch_dist nor asks for it, so it is missing after every such load.
        missing = [name for name in missing if not name.endswith(".core_attention._extra_state")]
        stored = strictness.stored_keys(checkpoint)
        unused += strictness.unused(stored, keys_of_all_ranks(chunks), strictness.NORM_KEYS)
    strictness.require_none(missing, unused)
    tensors = [item for chunk in chunks for item in chunk.state_dict().items() if torch.is_tensor(item[1])]
    unloaded = [name for name, tensor in tensors if tensor.isnan().any()]
    assert not unloaded, f"loading left NaNs in {unloaded}"


def keys_of_all_ranks(chunks):
    """The torch_dist keys that the model asks for."""
    metadata = {"dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True)}
    shards = [chunk.sharded_state_dict(metadata=metadata) for chunk in chunks]
    apply_factories(shards)
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, {shard.key for shard in nested_values(shards)})
    return set().union(*by_rank)


def _randomise(chunks):
    """Each shard gets values of its own, norms and biases too, equal only where Megatron replicates it."""
    for chunk in chunks:
        biases = [(name, buffer) for name, buffer in chunk.named_buffers() if name.endswith("expert_bias")]
        for name, param in [*chunk.named_parameters(), *biases]:
            if found := re.match(r"decoder\.layers\.(\d+)\.(.*)", name):
                name = f"{chunk.decoder.layers[int(found[1])].layer_number}.{found[2]}"
            if name == "output_layer.weight" and chunk.share_embeddings_and_output_weights:
                name = "embedding.word_embeddings.weight"
            if ".experts." in name:
                name += f"/{mpu.get_expert_model_parallel_rank()}/{mpu.get_expert_tensor_parallel_rank()}"
            elif getattr(param, "tensor_model_parallel", False):
                name += f"/{mpu.get_tensor_model_parallel_rank()}"
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            param.normal_(1.0 if "norm.weight" in name else 0.0, 0.2, generator=generator)


class FusedAdamStandIn(torch.optim.AdamW):
    """torch's arithmetic, counting steps for each group as the CUDA-only FusedAdam does.

    Megatron's own fallback to torch's Adam cannot resume the distributed optimizer.
    """

    __setstate__ = torch.optim.Optimizer.__setstate__

    def step(self):
        for group in (group for group in self.param_groups if group["params"]):
            for param in group["params"]:
                if self.state.get(param):
                    self.state[param]["step"] = torch.tensor(float(group.get("step", 0)))
            group["step"] = group.get("step", 0) + 1
        super().step()
        for state in self.state.values():
            state.pop("step", None)


def allow_training():
    distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_APEX_OPTIMIZER = True
    torch.optim.AdamW = FusedAdamStandIn
    type_of = torch.Tensor.type  # the optimizers sort parameters by the type names of CUDA tensors
    torch.nn.Parameter.type = lambda self, *a, **k: (
        type_of(self, *a, **k) if a or k else type_of(self).replace("torch.", "torch.cuda.")
    )
    torch.cuda.set_rng_state = lambda *a, **k: None
    torch.cuda.memory_stats = lambda *a, **k: {}


def _forward_step(samples, model):
    ids = next(samples)
    length = ids.shape[1] - 1

    def reduce(losses):
        total, count = losses.float().sum(), torch.tensor(losses.numel(), dtype=torch.int)
        return total, count, {"lm loss": torch.stack([total.detach().clone(), count])}

    has_mask = global_vars.get_args().create_attention_mask_in_dataloader
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1) if has_mask else None
    return model(ids[:, :-1], torch.arange(length)[None], mask, labels=ids[:, 1:].contiguous()), reduce


def _step(chunks, optimizer, scheduler):
    """A batch depends only on the number of samples consumed."""
    state, run = global_vars.get_train_state(), global_vars.get_run_config()
    size, generator = run.train.global_batch_size, torch.Generator().manual_seed(state.consumed_train_samples)
    length = global_vars.get_args().seq_length
    batch = torch.randint(run.tokenizer.vocab_size, (size, 1, length + 1), generator=generator)
    mine = batch[mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()]
    samples = [RerunDataIterator(iter(mine)) for _ in chunks]
    lr = max(group["lr"] for group in optimizer.param_groups)
    config, schedule = training.get_model_config(chunks[0]), get_forward_backward_func()
    data = samples if len(chunks) > 1 else samples[0]
    losses, *_ = training.train_step(
        _forward_step, data, chunks, optimizer, scheduler, config, schedule, iteration=state.iteration
    )
    state.iteration += 1
    state.consumed_train_samples += size
    return {"loss": float(losses["lm loss"]), "lr": float(lr)} if losses else {}


def _held_state(optimizer):
    """Each parameter, the flat range of it that this rank updates, its master copy, and its Adam state."""
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if part.is_stub_optimizer:
            continue
        groups, state = part.optimizer.param_groups, part.optimizer.state
        if hasattr(part, "model_param_group_index_map"):
            for param, (group, place) in part.model_param_group_index_map.items():
                span, master = part._get_model_param_range_map(param)["param"], groups[group]["params"][place]
                yield param, slice(span.start, span.end), master, state.get(master, {})
        else:
            pairs = zip(getattr(part, "fp32_from_float16_groups", []), getattr(part, "float16_groups", []), strict=True)
            models = {master: param for masters, params in pairs for master, param in zip(masters, params, strict=True)}
            for master in (master for group in groups for master in group["params"]):
                yield models.get(master, master), slice(None), master, state.get(master, {})


def _snapshot(chunks, optimizer, scheduler, numbers):
    state = global_vars.get_train_state()
    counters = {"iteration": state.iteration, "consumed_samples": state.consumed_train_samples}
    return snapshot_with(numbers | counters, chunks, optimizer, scheduler)


@torch.no_grad()
def snapshot_with(numbers, chunks, optimizer, scheduler):
    """Taken from live memory. NaN marks what other ranks hold."""
    places = {id(p.data): p for chunk in unwrap_model(chunks) for p in chunk.sharded_state_dict().values()}
    pieces = []
    for param, span, master, adam in _held_state(optimizer):
        place = places[id(param)]
        for kind, values in ({"weight": param.flatten()[span], "master": master} | adam).items():
            full = torch.full((param.numel(),), math.nan)
            full[span] = values.flatten().float().nan_to_num(math.inf, math.inf, -math.inf)
            if isinstance(place, ShardedTensorFactory):
                parts = nested_values(dataclasses.replace(place, data=full.view(param.shape)).build())
            else:
                parts = [dataclasses.replace(place, data=full.view(param.shape), dtype=full.dtype)]
            for part in parts:
                shape = (1,) * part.prepend_axis_num + tuple(part.local_shape)
                where = tuple(slice(start, start + size) for start, size in zip(part.global_offset, shape, strict=True))
                pieces.append((f"{kind}.{part.key}", part.global_shape, where, part.data.reshape(shape).clone()))
    counters = {
        "scheduler_steps": scheduler.num_steps,
        "loss_scale": float(optimizer.get_loss_scale()),
        "adam_step": max(float(group.get("step", 0)) for group in optimizer.param_groups),
    }
    dist.barrier()
    return numbers | counters, pieces


def merge(snapshots):
    merged = {}
    for numbers, pieces in snapshots:
        merged |= {name: torch.tensor(float(value), dtype=torch.float64) for name, value in numbers.items()}
        for name, shape, where, values in pieces:
            target = merged.setdefault(name, torch.full(shape, math.nan))[where]
            target.copy_(torch.where(values.isnan(), target, values))
    return {name: tensor.numpy() for name, tensor in merged.items()}
