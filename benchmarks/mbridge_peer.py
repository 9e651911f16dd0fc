"""mbridge loads a Llama into live Megatron ranks, which then save: the work of its own conversion script."""

import json

import torch
import transformers

from tests.consumers import ranks
from tests.consumers.megatron_cpu import core, shims


def convert(source, target, tp, pp):
    from mbridge import AutoBridge
    from megatron.core import parallel_state as mpu

    config = transformers.LlamaConfig(**json.loads((source / "config.json").read_text()))

    @torch.no_grad()
    def on_rank():
        shims.install()
        mpu.initialize_model_parallel(tp, pp)
        bridge = AutoBridge.from_config(config, make_vocab_size_divisible_by=128 * tp)
        bridge.vocab_size = config.vocab_size
        bridge.padded_vocab_size = config.vocab_size + -config.vocab_size % (128 * tp)
        # It builds Transformer Engine's layers, which need a GPU. Megatron's local ones name two norms otherwise.
        theirs = {
            "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
            "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
        }
        spell = bridge._weight_name_mapping_mcore_to_hf

        def respelt(name):
            for ours in theirs:
                name = name.replace(ours, theirs[ours])
            return spell(name)

        bridge._weight_name_mapping_mcore_to_hf = respelt
        sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
        (model,) = core.build(config, sizes, bridge.padded_vocab_size, 1, torch.bfloat16)
        bridge.load_weights([model.bfloat16()], str(source))
        torch.save({"model": model.state_dict()}, target / f"rank_{torch.distributed.get_rank()}.pt")

    ranks.run(tp * pp, on_rank)
