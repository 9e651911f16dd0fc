"""What real Megatron needs to run on a CPU. None of it touches layout, and only LatentAttentionCore computes."""

import contextlib
import importlib.util
import math
import re
import sys
import types
import typing
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests.consumers.megatron_cpu import recurrences


def import_megatron():
    """Stands in for the kernel modules that cannot be imported without triton."""
    if not hasattr(typing, "override"):  # 0.21 is written for Python 3.12
        typing.override = lambda method: method
        warn = warnings.warn
        warnings.warn = lambda *a, skip_file_prefixes=(), **k: warn(*a, **k)
    if not importlib.util.find_spec("triton"):
        root = Path(importlib.util.find_spec("megatron.core").origin).parent
        for path in root.rglob("*.py"):
            if b"\nimport triton\n" in path.read_bytes():
                name = ".".join(path.relative_to(root).with_suffix("").parts)
                sys.modules.setdefault(f"megatron.core.{name}", mock.MagicMock())
    if "transformer_engine" in sys.modules:  # Megatron builds the recurrent layers only with it
        recurrences.import_mamba()
        recurrences.install()
    importlib.import_module("megatron.core.models.gpt.gpt_layer_specs")
    # Making a config may import this, which would cost each forked rank a quarter of a second.
    importlib.import_module("megatron.core.models.gpt.experimental_attention_variant_module_specs")


class LatentAttentionCore(torch.nn.Module):
    """softmax(QK)V for keys and values of different widths, which Megatron has only through Transformer Engine."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.softmax_scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads_first = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, scale=self.softmax_scale)
        return out.permute(2, 0, 1, 3).flatten(2)


def _all_gather_any_sizes(parts, own, group=None):
    """NCCL gathers parts of unequal sizes, and gloo does not."""
    parts[dist.get_rank(group)].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def install():
    from megatron.core import tensor_parallel
    from megatron.core.models.common.embeddings import rotary_pos_embedding, yarn_rotary_pos_embedding
    from megatron.core.transformer import multi_latent_attention, multi_token_prediction
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils

    DotProductAttention.__new__ = lambda cls, *a, **k: (
        LatentAttentionCore(**k) if "v_channels" in k else object.__new__(cls)
    )

    for name in "QuantizedTensor", "TELinear", "TEColumnParallelLinear", "TELayerNormColumnParallelLinear":
        if not isinstance(getattr(multi_latent_attention, name, None), type):  # and yet is used in isinstance
            setattr(multi_latent_attention, name, type(name, (), {}))

    multi_token_prediction.is_inference_column_parallel_linear = lambda module: False

    def on_cpu(factory):
        def call(*args, **kwargs):
            if str(kwargs.get("device", "")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return factory(*args, **kwargs)

        return call

    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.Tensor.cuda = lambda self, *a, **k: self
    torch.cuda.synchronize = lambda *a, **k: None
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *a: None
    torch.cuda.is_current_stream_capturing = lambda: False
    for name in ("tensor", "ones", "zeros", "empty", "arange", "full", "rand"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    # It only guards dropout, which is off.
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *a, **k: contextlib.nullcontext()
    # The router then uses torch.mm. 0.16 leaves this name undefined when Transformer Engine is absent.
    moe_utils.te_general_gemm = None
    # On a GPU the split sizes become arrays as they are copied to the host.
    all_to_all = dist.all_to_all_single
    dist.all_to_all_single = lambda *a, **k: all_to_all(
        *a, **{n: v.tolist() if torch.is_tensor(v) else v for n, v in k.items()}
    )
    # Under sequence parallelism, the ranks that share an expert each bring another number of tokens.
    dist.all_gather = _all_gather_any_sizes
    # 0.21 keys its RoPE cache on torch.device("cuda", index).
    for module in rotary_pos_embedding, yarn_rotary_pos_embedding:
        module.torch = types.SimpleNamespace(**{**vars(torch), "device": lambda *a: torch.device("cpu")})
    # The all-to-all dispatcher copies token counts on a side stream.
    stream = mock.MagicMock()
    torch.cuda.Stream = torch.cuda.current_stream = lambda *a, **k: stream
    torch.cuda.stream = lambda *a, **k: contextlib.nullcontext()


def poison(chunks):
    """Whatever a load does not overwrite must show in the logits."""
    for chunk in chunks:
        for name, tensor in chunk.state_dict().items():
            if torch.is_tensor(tensor) and tensor.is_floating_point() and not re.search("_extra_state$", name):
                tensor.fill_(math.nan)


def causal_mask(config, length):
    """Compressed attention is always causal, and rejects a mask."""
    if getattr(config, "experimental_attention_variant", None) == "dsv4_hybrid":
        return None
    return torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)


def forward(chunks, ids, **images):
    """Runs every stage in turn. Ranks of the last get logits, as [batch, sequence, padded vocabulary]."""
    from megatron.core import parallel_state as mpu

    ids = torch.from_numpy(ids)
    batch, length = ids.shape
    positions = torch.arange(length).expand(batch, length)
    mask = causal_mask(chunks[0].config, length)
    for chunk in chunks:
        chunk.eval()
        if not chunk.pre_process:
            shares = chunk.config.tensor_model_parallel_size if chunk.config.sequence_parallel else 1
            streams = chunk.config.mhc_num_residual_streams if getattr(chunk.config, "enable_mhc_connections", 0) else 1
            hidden = torch.empty(length // shares, batch, streams * chunk.config.hidden_size)
            dist.recv(hidden, mpu.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor([hidden])
        chunk.mtp_process = False  # prediction layers only add to the loss
        chunk.config.mtp_num_layers = None
        if hasattr(chunk, "language_model"):  # it works out its positions, and passes on no other option
            chunk.language_model.mtp_process = False
            if chunk.post_process:
                chunk.language_model.output_layer.gather_output = True
            out = chunk(input_ids=ids, **images)
            out = out[0] if isinstance(out, tuple) else out
        else:
            out = chunk(ids, positions, mask, runtime_gather_output=True)
        if chunk.post_process:
            return out.numpy()
        dist.send(out.contiguous(), mpu.get_pipeline_model_parallel_next_rank())
    return None
