"""Tells whether a load left part of a checkpoint unused."""

# torch_dist holds these norms under the key of Transformer Engine and that of the local layers, so either loads it.
NORM_KEYS = {
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "linear_q_up_proj.layer_norm_": "q_layernorm.",
    "linear_kv_up_proj.layer_norm_": "kv_layernorm.",
}
# A rank's file holds a prediction layer under the name of megatron-core 0.21 and that of 0.16, so either loads it.
PREDICTION_NAMES = {".mtp_model_layer.": ".transformer_layer."}


def iteration_folder(checkpoint):
    mark = (checkpoint / "latest_checkpointed_iteration.txt").read_text().strip()
    return checkpoint / ("release" if mark == "release" else f"iter_{int(mark):07d}")


def is_torch_dist(checkpoint):
    return (iteration_folder(checkpoint) / "metadata.json").exists()


def stored_keys(checkpoint):
    """The keys of the tensors in a torch_dist checkpoint."""
    from megatron.core import dist_checkpointing

    return set(dist_checkpointing.load_tensors_metadata(str(iteration_folder(checkpoint))))


def unused(stored, loaded, second_names):
    """The names in `stored` that were not loaded, under that name or under the other one of a pair."""

    def one_spelling(name):
        for first, second in second_names.items():
            name = name.replace(first, second)
        return name

    used = {one_spelling(name) for name in loaded}
    return [name for name in stored if one_spelling(name) not in used]


def require_none(missing, unused):
    assert not missing and not unused, (
        f"the checkpoint lacks {sorted(set(missing))}; the model has no use for {sorted(set(unused))}"
    )
