"""streamconv beside transformers 4."""

import torch
import transformers

import streamconv

assert transformers.__version__ == "4.57.6"


def verify(folder, reference):
    result = streamconv.verify(folder, logits=reference)
    return result.problems, result.largest_logit_difference


def mega_config(folder):
    """Of a model that loaded with no missing or unused key, and that ran."""
    model, loading = transformers.MegaForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    assert model.eval()(torch.arange(16)[None]).logits.isfinite().all()
    return model.config.to_dict()


def logits(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return model.eval()(torch.from_numpy(ids)).logits.detach().numpy()
