"""flash-attention's GPTLMHeadModel: its state dict, whole or for each TP rank, and its GPT2Config."""

from typing import Any

from streamconv.blocks.attention import QKV
from streamconv.blocks.embedding import Embedding
from streamconv.blocks.mlp import Mlp
from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.checkpoints.format import Written
from streamconv.checkpoints.hf.writing import shard_files
from streamconv.containers import safetensors
from streamconv.errors import RefusedError
from streamconv.families.gpt2 import GPT2
from streamconv.families.opt import OPT
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, with_dtype
from streamconv.model.roles import EMBEDDING, Role
from streamconv.model.rules import COLUMNS, ROWS, Rule, StoredTensor, bind
from streamconv.model.settings import Derived, Dialect, Key, unless_usual
from streamconv.model.ways_on import require_expressible
from streamconv.plans import OutputFile
from streamconv.tensors import Tensor
from streamconv.transforms.positions import with_position_padding
from streamconv.transforms.vocabulary import with_vocab_rows

ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "sqrelu": "squared_relu"}
FLASH = Dialect(
    {
        **GPT2.settings,
        "activation": Key("activation_function", choices=ACTIVATIONS),
        "norm_first": Key("prenorm"),
        "final_norm": Derived("prenorm", lambda config, fields: fields.norm_first),
        "embedding_dim": Key(OPT.dialect.label("embedding_dim"), null=0),
        "qkv_bias": unless_usual(Key("qkv_proj_bias", True)),
        "out_bias": unless_usual(Key("out_proj_bias", True)),
        "mlp_bias": unless_usual(Key("mlp_fc1_bias", True, aliases=("mlp_fc2_bias",))),
    }
)
CARRIED = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "pad_token_id": "pad_token_id"}
CARRIED |= {"init_std": "initializer_range", "initializer_range": "initializer_range"}
LAYER = "transformer.layers.{layer}."
RULES = (
    Rule("transformer.embeddings.word_embeddings", ("embedding",), split=ROWS),
    Rule("transformer.embeddings.position_embeddings", ("positions",), split=COLUMNS),
    Rule("transformer.embeddings.project_in", ("project_in",)),
    Rule(LAYER + "norm1", ("attention_norm",)),
    Rule(LAYER + "mixer.Wqkv", QKV, split=ROWS),
    Rule(LAYER + "mixer.out_proj", ("attention.out",), split=COLUMNS),
    Rule(LAYER + "norm2", ("mlp_norm",)),
    Rule(LAYER + "mlp.fc1", ("mlp.up",), split=ROWS),
    Rule(LAYER + "mlp.fc2", ("mlp.down",), split=COLUMNS),
    Rule("transformer.ln_f", ("final_norm",)),
    Rule("project_out", ("project_out",)),
    Rule("lm_head", ("head",), split=ROWS),
)


def write(model: Model, job: Job, ledger: Ledger) -> Written:
    tp, multiple, source = job.tp or 1, job.vocab_multiple or 1, model.config or model.token_ids
    with ledger.gathering():
        require_expressible(model.arch, model.dialect, FLASH, "flash-attn")
    rows = model.arch.vocab + -model.arch.vocab % multiple
    _require_divisible(model.arch, rows, tp, job)
    ledger.stop_if_refused()
    model = with_vocab_rows(with_position_padding(model, 0, ledger), model.arch.vocab, ledger)
    model = with_vocab_rows(model, rows, ledger)
    if rows > model.arch.vocab:
        ledger.notes.append(f"The {rows - model.arch.vocab} padding tokens get the logit 0: mask them when you sample.")
    config: dict[str, Any] = {"model_type": "gpt2"} | FLASH.write(model.arch) | {"pad_vocab_size_multiple": multiple}
    config |= {new: source[old] for old, new in CARRIED.items() if old in source}
    if tp > 1:
        config["fused_bias_fc"] = True  # its parallel layers require this
    stored_tensors = bind(RULES, model.arch.having(vocab=rows), "flash-attn")
    ranks = [_state_dict(model, stored_tensors, rank, tp) for rank in range(tp)]
    if job.config_only:
        files = []
    elif tp == 1:
        files = shard_files(ranks[0], job.max_shard_size, beside=model.files)
    else:
        files = [
            OutputFile(f"rank_{n:02d}.safetensors", safetensors.lay_out(held), "ranks") for n, held in enumerate(ranks)
        ]
    files += companions.output_files(model, config if job.config_only else with_dtype(config, model.dtype))
    return Written(files, CONFIG, {"tp": tp, "vocab_rows": rows})


def _require_divisible(arch: Architecture, rows: int, tp: int, job: Job) -> None:
    ffn = arch.block(Mlp).ffn
    obstacles = {
        "flash-attn cannot build a post-norm or projected model (OPT-350m) on TP ranks. Leave out --tp.": (
            not arch.norm_first or arch.block(Embedding).embedding_dim
        ),
        f"--tp {tp} is more than the {arch.heads} attention heads. Choose fewer ranks.": tp > arch.heads,
        f"--tp {tp} does not divide the widths {arch.hidden} and {ffn}. Choose one that does.": (
            arch.hidden % tp or ffn % tp
        ),
        f"--tp {tp} does not divide {rows} vocabulary rows. Give --vocab-multiple {tp}.": rows % tp,
        "--max-shard-size means nothing with --tp: each rank has one file.": job.max_shard_size,
    }
    if problems := [problem for problem, holds in obstacles.items() if holds and tp > 1]:
        raise RefusedError(*problems)


def _state_dict(model: Model, stored_tensors: list[StoredTensor], rank: int, tp: int) -> dict[str, Tensor]:
    """Returns the state dict of one TP rank.

    Attention is cut by whole heads, the remainder going to the first ranks, and fused on each rank.
    """
    share, odd = divmod(model.arch.heads, tp)
    first, last = ((n * share + min(n, odd)) * model.arch.head_dim for n in (rank, rank + 1))
    tensors = {}
    for stored in stored_tensors:
        if stored.split_axis is not None:
            is_attention = stored.role.module.startswith("attention.")
            parts: dict[Role, Tensor] = {
                role: whole.narrow(stored.split_axis, first, last)
                if is_attention
                else whole.part(stored.split_axis, rank, tp)
                for role in stored.roles
                if (whole := model.tensors[role])
            }
            tensors[stored.name()] = stored.resized(parts).pack(parts)
        elif stored.rule.split is None or rank == 0:  # the bias of a linear that is cut by columns is added once
            tensors[stored.name()] = stored.pack(model.tensors)
    if model.arch.tied:  # its loader wants the head under its own name too
        tensors["lm_head.weight"] = model.tensors[EMBEDDING].part(0, rank, tp)
    return tensors
