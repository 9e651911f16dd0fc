"""flash-attn's own GPTLMHeadModel on a CPU, with stand-ins for kernels that these models do not call."""

import sys
import types

import torch
import torch.distributed as dist
import transformers.generation  # noqa: F401  before torchvision is stood in for
from safetensors.torch import load_file
from transformers import GPT2Config

from tests.consumers import ranks

for name in "flash_attn_2_cuda", "fused_dense_lib", "torchvision", "torchvision.ops":
    sys.modules[name] = types.ModuleType(name)
sys.modules["torchvision.ops"].StochasticDepth = torch.nn.Identity

from flash_attn.models.gpt import GPTLMHeadModel  # noqa: E402
from flash_attn.ops import fused_dense  # noqa: E402
from flash_attn.utils.pretrained import state_dict_from_pretrained  # noqa: E402

fused_dense.fused_dense_func = lambda x, weight, bias=None, *_, **__: torch.nn.functional.linear(x, weight, bias)


def logits(folder, ids, tp=1):
    @torch.no_grad()
    def on_rank():
        config = GPT2Config.from_pretrained(folder, sequence_parallel=False)
        config.sequence_parallel = False
        model = GPTLMHeadModel(config, process_group=dist.group.WORLD if tp > 1 else None)
        path = folder / f"rank_{dist.get_rank():02d}.safetensors"
        model.load_state_dict(load_file(path) if tp > 1 else state_dict_from_pretrained(str(folder)), strict=True)
        return model.eval()(torch.from_numpy(ids)).logits

    return torch.cat(ranks.run(tp, on_rank), -1).numpy()
