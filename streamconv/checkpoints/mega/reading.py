"""The original MEGA masked language model, which becomes transformers' MegaForMaskedLM by renaming alone."""

from collections.abc import Iterator
from typing import Any

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.hf import shards
from streamconv.checkpoints.mega import ARGS, ENCODER, HEAD
from streamconv.containers import unpickling
from streamconv.containers.damage import LARGEST_PICKLE, counts, parsing, require_at_most
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.architecture import MOST_LAYERS
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, main_dtype, with_dtype
from streamconv.storage import File
from streamconv.tensors import Shape

SIZES = {
    "hidden_size": "encoder_embed_dim",
    "shared_representation_size": "encoder_z_dim",
    "intermediate_size": "encoder_hidden_dim",
    "ema_projection_size": "encoder_n_dim",
    "nffn_hidden_size": "encoder_ffn_embed_dim",
    "max_positions": "max_source_positions",
}
SETTINGS = SIZES | {
    "chunk_size": "encoder_chunk_size",
    "dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "hidden_dropout_prob": "hidden_dropout",
    "nffn_activation_dropout_prob": "activation_dropout",
    "activation": "activation_fn",
    "attention_activation": "attention_activation_fn",
    "truncation": "truncation_length",
    "normalization_type": "normalization_type",
    "normalize_before_mega": "normalize_before",
    "normalize_before_ffn": "normalize_before",
    "use_feature_dropout": "feature_dropout",
    "relative_positional_bias": "rel_pos_bias",
}
FIXED = {
    "model_type": "mega",
    "architectures": ["MegaForMaskedLM"],
    "bidirectional": True,  # the original encoder always is, whatever its args say
    "tie_word_embeddings": False,  # the head was trained apart, and loading would replace it
    "norm_affine": True,
    "add_token_type_embeddings": False,
    "add_lm_hidden_dense_layer": False,
}
BATCH_NORM = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
NORMS = {
    "scalenorm": ("scalar",),
    "layernorm": ("weight", "bias"),
    "batchnorm": BATCH_NORM,
    "syncbatchnorm": BATCH_NORM,
}


def read(checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger) -> Model:
    if absent := [name for name in (ARGS, ENCODER, HEAD) if name not in checkpoint.files]:
        raise RefusedError(*(f"{checkpoint.url}/{name} is missing. Copy it again." for name in absent))
    config = _config(checkpoint.files[ARGS])
    if job.set:
        ledger.refuse(f"--set means nothing for this source. Convert it, and then edit the output's {CONFIG}.")
    ledger.inventory.enter(shards.state_dict(checkpoint.files[ENCODER], ledger))
    ledger.inventory.enter(shards.state_dict(checkpoint.files[HEAD], ledger))
    if config["normalization_type"] not in NORMS:
        ledger.refuse(
            f"normalization_type is {config['normalization_type']}, and transformers computes only "
            f"{', '.join(NORMS)} as the original does. Keep this model in its own code, or correct {ARGS}."
        )
        return Model(format=checkpoint.format, carried=ledger.inventory.take_rest(), config=config)
    tensors = {new: ledger.inventory.take(old, shape) for old, new, shape in _tensors(config)}
    ledger.inventory.close(f"the MEGA model in {ARGS}")
    ledger.notes.append("transformers 4.57 is the last release that has MegaForMaskedLM.")
    return Model(
        format=checkpoint.format,
        carried=tensors,
        config=with_dtype(config, main_dtype(tensors.values())),
        files=companions.travelling(checkpoint),
    )


def _config(file: File) -> dict[str, Any]:
    with parsing(file, "file of MEGA arguments"):
        require_at_most(file.size, LARGEST_PICKLE, "bytes")
        saved = unpickling.loads(file.read())[0]
        namespace = saved["mega_args"]
        if namespace.kind.module != "__main__" and namespace.kind not in (
            ("argparse", "Namespace"),
            ("types", "SimpleNamespace"),
        ):
            raise RefusedError(
                f"{file.url} holds a {'.'.join(namespace.kind)} where plain arguments belong. Nothing was run."
            )
        config = {new: namespace.state[old] for new, old in SETTINGS.items()}
        config |= {"num_hidden_layers": saved["depth"], "vocab_size": saved["vocab_size"]}
        if not all(value is None or type(value) in (bool, int, float, str) for value in config.values()):
            raise ValueError("an argument is not a plain value")
        counts([config[key] for key in (*SIZES, "num_hidden_layers", "vocab_size")])
        require_at_most(config["num_hidden_layers"], MOST_LAYERS, "layers")
        config |= FIXED | {
            "use_chunking": config["chunk_size"] > 0,
            "use_normalized_ffn": config["nffn_hidden_size"] > 0,
        }
    if config["use_chunking"] and config["relative_positional_bias"] == "simple":
        config["max_positions"] = config["chunk_size"]  # the original sizes its bias by the chunk
    return config


def _tensors(config: dict[str, Any]) -> Iterator[tuple[str, str, Shape]]:
    """Yields each tensor's name in the original, its name in transformers, and its shape."""
    width, shared, inner, ema, ffn, positions = (config[key] for key in SIZES)
    vocab = config["vocab_size"]
    renamed: dict[str, tuple[str, Shape]] = {
        "gamma": ("qk_weight", (2, shared)),
        "beta": ("qk_bias", (2, shared)),
        "move.delta": ("ema_gate.damping_factor", (2 * width, ema, 1)),
        "move.alpha": ("ema_gate.decay_factor", (2 * width, ema, 1)),
        "move.beta": ("ema_gate.ema_expansion_matrix", (2 * width, ema, 1)),
        "move.gamma": ("ema_gate.kernel_projection_matrix", (2 * width, ema)),
        "move.omega": ("ema_gate.residual_weight", (width,)),
    }
    same: dict[str, Shape] = {"mega_layer.rel_pos_bias.rel_pos_bias": (2 * positions - 1,)}
    if config["relative_positional_bias"] == "rotary":
        renamed["rel_pos_bias.beta"] = "rel_pos_bias.b_param", (1, shared)
        same = {"mega_layer.rel_pos_bias.alpha": (1, shared), "mega_layer.rel_pos_bias._float_tensor": (1,)}
    linears = {"mega_layer.v_proj": (inner, width), "mega_layer.h_proj": (width, inner)}
    linears |= {"mega_layer.mx_proj": (shared + inner + 2 * width, width)}
    if ffn:
        linears |= {"nffn.fc1": (ffn, width), "nffn.fc2": (width, ffn)}
    for name, shape in linears.items():
        same |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    norm_shapes: dict[str, Shape] = {"scalar": (1,), "num_batches_tracked": ()}
    for part in ("mega_layer", "nffn") if ffn else ("mega_layer",):
        for param in NORMS[config["normalization_type"]]:
            same[f"{part}.norm.norm.{param}"] = norm_shapes.get(param, (width,))
    yield "embedding_layer.weight", "mega.embedding_layer.word_embeddings.weight", (vocab, width)
    for layer in range(config["num_hidden_layers"]):
        for old, (new, stored) in renamed.items():
            yield f"encoders.{layer}.mega_layer.{old}", f"mega.layers.{layer}.mega_layer.{new}", stored
        for name, stored in same.items():
            yield f"encoders.{layer}.{name}", f"mega.layers.{layer}.{name}", stored
    yield "weight", "mlm_head.weight", (vocab, width)
    yield "bias", "mlm_head.bias", (vocab,)
