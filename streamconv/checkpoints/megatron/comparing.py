"""A run as `diff` sees it. A pinned arg is one more setting to compare, since no output has to carry it."""

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.hf import family_choice
from streamconv.checkpoints.megatron import hybrid, inert_args, run_config, trainer_args
from streamconv.checkpoints.megatron.args_account import dialect_of
from streamconv.checkpoints.megatron.dist_reading import DistFiles
from streamconv.checkpoints.megatron.rank_reading import RankFiles
from streamconv.checkpoints.megatron.run_config import RUN_CONFIG
from streamconv.checkpoints.megatron.saved_args import OBJECT, opaque_args, saved_args
from streamconv.containers.documents import read_yaml
from streamconv.job import Job
from streamconv.model.block import Args, shipped_kinds
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.settings import Dialect

# The args that begin with the words on the right are inert only while the pinned args on the left are not set.
DETAILS = {
    ("use_mup",): ("mup_",),
    ("enable_mhc_connections", "enable_hyper_connections"): ("mhc_", "num_residual_streams"),
    ("wide_residual", "wide_residual_num_streams"): ("wide_residual_",),
    ("moe_shortcut_connection", "moe_num_hash_layers"): ("moe_shortcut_", "hash_moe_"),
    ("retro_add_retriever",): ("retro_",),
    ("train_type", "tuner_type", "lora_adapter_path", "multi_lora_n_adapters"): ("lora_", "use_rslora", "use_dora"),
}
# These choose layers that no block knows. Such layers may read the args of any block, and those of LAYER_DETAILS.
OTHER_LAYERS = (
    *("experimental_attention_variant", "linear_attention_type", "hybrid_override_pattern", "is_hybrid_model"),
    *("mtp_hybrid_override_pattern", "hybrid_attention_ratio", "hybrid_mlp_ratio", "model_builder"),
    *("custom_model_provider_path", *run_config.SPEC_KEYS),
)
LAYER_DETAILS = ("csa_", "dsa_indexer_", "gdp_", "output_projection_", "attention_latent_norm_epsilon")
# Each names a file that describes the model. The arg on the right has that file's text, if any does.
FILES = {"yaml_cfg": "", "heterogeneous_layers_config_path": "heterogeneous_layers_config_encoded_json"}


class _Unread:
    """Stands for an object or a file in the args. Nothing shows that two of them are equal, so none equals another."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __repr__(self) -> str:
        return f"{self.what} that is not read"


def with_unread_objects(args: Args) -> Args:
    return {key: _Unread(OBJECT) if value == OBJECT else value for key, value in args.items()}


def pinned(spelt: dict[str, Args], checkpoint: Checkpoint, job: Job, ledger: Ledger) -> Args:
    """The pinned args that are set in any of a run's descriptions, and the args that those bring into play.

    The job may ignore any of them.
    """
    found: Args = {}
    for where, args in spelt.items():
        whole = _whole_values(checkpoint) if where == RUN_CONFIG else {}
        dialect = dialect_of(args, family_choice.own_kinds(job))
        keys = [
            key
            for key, harmless in dialect.only.items()
            if args.get(key) not in (None, harmless) and not ledger.ignored.covers(key, args[key])
        ]
        keys += [key for key in _details(keys, args, dialect) if not ledger.ignored.covers(key, args[key])]
        for key in keys:
            value = _Unread("a file") if key in FILES and not args.get(FILES[key]) else whole.get(key) or args[key]
            found[key if found.get(key, value) == value else f"{key} in {where}"] = value
    return with_unread_objects(found)


def _details(pinned_keys: list[str], args: Args, dialect: Dialect) -> list[str]:
    """The args that a plain model does not read, and one with these pinned args does."""
    starts = [start for switches, own in DETAILS.items() if set(switches) & set(pinned_keys) for start in own]
    of_blocks: set[str] = set()
    if set(OTHER_LAYERS) & set(pinned_keys):
        starts += LAYER_DETAILS
        of_blocks = {key for kind in shipped_kinds() for key in (*Dialect(kind.ARGS).mapped_keys, *kind.ONLY_ARGS)}
    compared = {*dialect.mapped_keys, *dialect.only}
    return [key for key in args if (key.startswith(tuple(starts)) or key in of_blocks) and key not in compared]


def as_stored(checkpoint: Checkpoint, job: Job, ledger: Ledger) -> tuple[Model, Args]:
    """The run's tensors by their stored names, with every arg that may matter as `unknown`, and its pinned args."""
    saved = DistFiles(checkpoint, ledger) if checkpoint.format == "megatron-dist" else RankFiles(checkpoint, ledger)
    args = opaque_args(saved.common) | saved_args(saved.common)
    spelt = {"the args": args}
    settings = dict(args)
    if RUN_CONFIG in checkpoint.files:
        from_file = hybrid.without_plain_spec(run_config.read(checkpoint.files[RUN_CONFIG], has_hf_config=True), args)
        spelt[RUN_CONFIG] = from_file
        settings = from_file | args
    inert, prefixes = inert_args.INERT | trainer_args.INERT, (*inert_args.INERT_PREFIXES, *trainer_args.INERT_PREFIXES)
    dialect = dialect_of(settings, family_choice.own_kinds(job))
    mapped = set(dialect.mapped_keys)
    telling = {
        key: value
        for key, value in settings.items()
        if key in mapped
        or not (key in dialect.only or key in inert or key.startswith(prefixes) or ledger.ignored.covers(key, value))
    }
    found = pinned(spelt, checkpoint, job, ledger)
    model = Model(
        format=saved.format,
        carried=saved.as_stored(),
        config=companions.read_config(checkpoint),
        unknown=with_unread_objects(telling) | found,
        has_training_state=saved.has_optimizer,
    )
    return model, found


def _whole_values(checkpoint: Checkpoint) -> Args:
    """The run config's own values. As args, code is only its name, without what it is called with."""
    document = read_yaml(checkpoint.files[RUN_CONFIG])
    return run_config.model_fields(document) | {"peft": document.get("peft")}
