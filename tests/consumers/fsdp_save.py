"""Real FSDP and DTensor ranks that take a step and save a distributed checkpoint."""

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from tests.consumers import ranks


def with_fsdp(source, folder, ids):
    """On three ranks, which divide none of the sizes. Returns the logits of the trained model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")

    def on_rank():
        mesh, tokens = init_device_mesh("cpu", (3,)), torch.from_numpy(ids)
        for n, layer in enumerate(model.model.layers):
            model.model.layers[n] = fully_shard(checkpoint_wrapper(layer), mesh=mesh)
        optimizer = torch.optim.AdamW(fully_shard(model, mesh=mesh).parameters(), lr=0.01)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"app": {"model": weights, "optim": state}, "step": torch.tensor(1)}, checkpoint_id=folder)
        with torch.no_grad():
            return model.eval()(tokens, use_cache=False).logits.numpy()

    return ranks.run(3, on_rank)[0]


def in_boxes(source, folder):
    """Matrices cut both ways on a 2 x 2 mesh, at the top of the state dict and under a compiled model's names."""
    state = transformers.AutoModelForCausalLM.from_pretrained(source).state_dict()

    def on_rank():
        mesh = init_device_mesh("cpu", (2, 2))
        cut = {f"_orig_mod.{n}": distribute_tensor(t, mesh, [Shard(t.ndim - 1), Shard(0)]) for n, t in state.items()}
        dcp.save(cut | {"optimizer": {"moment": torch.ones(3)}}, checkpoint_id=folder)

    ranks.run(4, on_rank)
