"""verl's `transformer_config.json`, which the config that describes its save must agree with.

It has the fields of Megatron's model config, without those that hold code: the activation and the layer spec. Unless
Megatron-Bridge built the model, it also lacks what GPTModel takes apart from that config, such as the rope.
"""

from streamconv.blocks import sparse_attention
from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.checkpoints.hf import configs, family_choice
from streamconv.checkpoints.megatron import run_config
from streamconv.checkpoints.megatron.args_account import dialect_of
from streamconv.checkpoints.megatron.settings import ACTIVATION_ARGS, dialect_for
from streamconv.containers.damage import parsing
from streamconv.containers.documents import read_json
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.model.classifiers import scored_in
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.storage import File

# Reading makes each of these args from a field, and gives it a default where the file lacks that field.
MADE_FROM = {
    "untie_embeddings_and_output_weights": "share_embeddings_and_output_weights",
    "group_query_attention": "num_query_groups",
    "vocab_size": "vocab_size",
}
# The length is that of training, and the tensors show whether the MLP is gated.
NOT_SHOWN: tuple[str, ...] = (*ACTIVATION_ARGS, "swiglu", "max_position_embeddings", *run_config.SPEC_KEYS)
# These count layers in one way or another, by the class of the model's builder, which the file does not name.
NOT_SHOWN += (sparse_attention.FREQ, sparse_attention.OFFSET)
# The tensors show these, and a trainer may leave the layers out of a model whose config has them.
OF_PREDICTION = ("prediction_layers", "prediction_letters")


def require_agreement(file: File, model: Model, job: Job, ledger: Ledger) -> None:
    """Refuses each setting of the model's config that verl trained with another value of."""
    family = family_choice.of_config(model.config, job)
    if not (family and model.config):
        return
    try:
        by_config = model.architecture or family.dialect.read(model.config, CONFIG)
    except RefusedError:  # such a model is copied like one of no family
        return
    megatron = dialect_for(by_config)
    if isinstance(expected := megatron.read_back(by_config), str):
        return
    stated = _stated(file, ledger)
    saved = _read(megatron.write(by_config), stated, file, job, ledger)
    idle = [*OF_PREDICTION]
    if scored_in(by_config):
        idle.append("tied")
    if saved.vocab < by_config.vocab:  # a larger one cuts no token
        idle.append("vocab")
    fields = [field for field in saved.differences(expected) if field not in idle]
    if fields:
        trained = saved.having(**{field: getattr(by_config, field) for field in idle})
        trained = configs.settled(trained, family, job)
        ledger.problems += configs.disagreements(trained, dialect_for(saved), file.url, by_config, family)
    unshown = "the activation or the layer spec" if "rotary_base" in stated else "the rope, activation or layer spec"
    ledger.notes.append(f"{CONFIG} is compared with {file.url}, which does not show {unshown}.")


def _stated(file: File, ledger: Ledger) -> Args:
    """The args that the file gives, and that the job does not ignore by name."""
    fields = dict(ledger.ignored.without_named(read_json(file)))
    with parsing(file, "verl model config"):
        args = run_config.as_args({"model": fields})
    absent = [arg for arg, field in MADE_FROM.items() if fields.get(field) is None]
    return {key: value for key, value in args.items() if key not in (*NOT_SHOWN, *absent)}


def _read(of_config: Args, stated: Args, file: File, job: Job, ledger: Ledger) -> Architecture:
    """The model that the file describes, with the config's word for all that it does not show."""
    args = of_config | stated
    dialect = dialect_of(args, family_choice.own_kinds(job))
    ignored = [key for key, value in dialect.unsupported(args).items() if ledger.ignored.covers(key, value)]
    arch = dialect.read(of_config | {key: value for key, value in stated.items() if key not in ignored}, file.url)
    extras = {key: value for key, value in arch.extras.items() if not ledger.ignored.covers(key, value)}
    return arch.having(extras=extras)
