"""What Megatron calls each tensor. The blocks have the rules; these are the names around them."""

from typing import NamedTuple

from msgspec.structs import replace

from streamconv.blocks.attention import QKV
from streamconv.blocks.hyper_connections import INNER, AttentionConnection, LastMix
from streamconv.checkpoints.megatron.layer_keys import HYBRID_FINAL_NORM
from streamconv.checkpoints.megatron.layout import Layout
from streamconv.errors import RefusedError
from streamconv.model.architecture import Architecture
from streamconv.model.block import HALVES, Block, MegatronRule, Position, shipped_kinds
from streamconv.model.roles import Role
from streamconv.model.rules import COLUMNS, EXPERT, ROWS, Rule, StoredTensor, bind

HEAD, LEGACY_TIED_HEAD = "output_layer.weight", "word_embeddings_for_head/weight"
HEAD_BIAS = "output_layer.bias"
FINAL_NORM = "decoder.final_layernorm"
LEGACY = "language_model/"
# A prediction layer's own transformer layer has the first name up to megatron-core 0.16 and in torch_dist.
PREDICTION_BODIES = ("transformer_layer", "mtp_model_layer")


class Named(NamedTuple):
    """A stored tensor, whose name is within its layer.

    For the optimizer's order, it has the number of its block in the model, of its rule in the block, and of the block's
    first rule for experts.
    """

    stored: StoredTensor
    position: Position
    block: int = 0
    rule: int = 0
    first_expert_rule: int = 0


def core(arch: Architecture, layout: Layout) -> list[Named]:
    rules = {type(block): _rules(block, arch, layout) for block in arch.used}
    parameters = {type(block): list(block.parameters(arch)) for block in arch.used}
    numbers = {(layer, block.POSITION): number for number, (layer, block) in enumerate(arch.blocks)}
    found = []
    for number, (layer, block) in enumerate(arch.blocks):
        own, position, earlier = rules[type(block)], block.POSITION, 0
        if isinstance(block, AttentionConnection):  # it is in the layer of the block that it wraps, after that
            position, number = block.AROUND, numbers[layer, block.AROUND]
            earlier = len(rules[type(arch.blocks[number][1])])
        elif isinstance(block, LastMix):  # the decoder's own parameters come before those of its layers
            number = -1
        roles = {Role(p.module, p.param, layer): p for p in parameters[type(block)]}
        first = next((n for n, rule in enumerate(own) if EXPERT in rule.name), 0)
        for stored in bind(own, arch, "Megatron", roles):
            found.append(Named(stored, position, number, earlier + own.index(stored.rule), first))
    if own_blocks(arch):
        _require_sound([named.stored for named in found])
    return found


def _rules(block: Block, arch: Architecture, layout: Layout) -> list[Rule]:
    rules = block.megatron(arch, layout)
    if arch.streams and block.POSITION in HALVES:
        return [replace(rule, name=INNER + rule.name) for rule in rules]
    return [replace(r, name=HYBRID_FINAL_NORM) if layout.is_hybrid and r.name == FINAL_NORM else r for r in rules]


def own_blocks(arch: Architecture) -> list[str]:
    """The names of the model's blocks that a user's family brought."""
    return [type(block).__name__ for block in arch.used if type(block) not in shipped_kinds()]


def _require_sound(stored_tensors: list[StoredTensor]) -> None:
    owners: dict[tuple[int | None, str], Role] = {}
    for stored in stored_tensors:
        rule, role = stored.rule, stored.role
        if stored.experts and not stored.is_by_expert:
            raise RefusedError(f"Megatron has a tensor for each expert. Put {EXPERT} in the name {rule.name}.")
        if rule.split not in (None, ROWS, COLUMNS):
            raise RefusedError(f"Megatron's rule for {rule.name} has split={rule.split!r}. Give ROWS, COLUMNS or None.")
        if (other := owners.setdefault((role.layer, stored.name()), role)) != role:
            raise RefusedError(f"Megatron's rules give {other} and {role} one name, {stored.name()}. Rename one.")


def legacy(arch: Architecture, layout: Layout, version: float) -> list[Named]:
    """The stored tensors of Megatron's legacy GPT model. A slash in a name is a level of nesting."""
    # A rank's rows are [3, head, dim] in version 0, [head, dim, 3] in 1.0, and [head, 3, dim] since.
    if version < 1:
        groups = layout.tp
    elif version < 2:
        groups = arch.heads * arch.head_dim
    else:
        groups = arch.kv_heads
    rules = [
        Rule(LEGACY + "embedding/word_embeddings/{param}", ("embedding",), split=ROWS),
        Rule(LEGACY + "embedding/position_embeddings/{param}", ("position_padding", "positions")),
        Rule(LEGACY + "encoder/final_layernorm", ("final_norm",)),
        Rule(LEGACY + "output_layer/{param}", ("head",), split=ROWS),
        Rule("input_layernorm", ("attention_norm",)),
        Rule("self_attention.query_key_value", QKV, groups=groups, split=ROWS),
        Rule("self_attention.dense", ("attention.out",), split=COLUMNS),
        Rule("post_attention_layernorm", ("mlp_norm",)),
        Rule("mlp.dense_h_to_4h", ("mlp.gate", "mlp.up"), groups=layout.tp, split=ROWS),
        Rule("mlp.dense_4h_to_h", ("mlp.down",), split=COLUMNS),
    ]
    positions = {p.module: block.POSITION for block in arch.used for p in block.parameters(arch)}
    return [Named(stored, positions[stored.role.module]) for stored in bind(rules, arch, "megatron-legacy")]


def layer_number(layer: int, position: Position, arch: Architecture, layout: Layout) -> int:
    """Megatron's number for the layer that has a block."""
    return 2 * layer + HALVES.index(position) if layout.is_hybrid and not arch.layer_letters else layer


def prediction_prefixes(named: Named, arch: Architecture, layout: Layout) -> list[str]:
    """The prefixes that a prediction layer's tensor may be stored under. Empty for any other tensor."""
    role = named.stored.role
    if role.layer is None or role.layer < arch.layers:
        return []
    prefix = f"mtp.layers.{role.layer - arch.layers}."
    if role.module.startswith("prediction."):
        return [prefix]
    if layout.is_hybrid:
        return [f"{prefix}{PREDICTION_BODIES[1]}.layers.{HALVES.index(named.position)}."]
    return [f"{prefix}{body}." for body in PREDICTION_BODIES]


def is_second_name(name: str, layout: Layout) -> bool:
    """Whether a tensor has another name in the same rank's file, under which it is counted."""
    return PREDICTION_BODIES[1] in name and not layout.is_hybrid


def extra_states(stored: StoredTensor, name: str, is_te: bool) -> list[str]:
    """The name of the `_extra_state` that goes with this tensor, if any. Linears and TE's norms have one."""
    module, _, param = name.rpartition(".")
    has_one = "linear_" in module or module.endswith("eh_proj") or (is_te and "norm" in module)
    has_one = has_one and param.startswith("weight")
    if isinstance(stored.rule, MegatronRule) and stored.rule.has_extra_state is not None:
        has_one = stored.rule.has_extra_state
    return [f"{module}._extra_state"] if has_one and stored.role.param == "weight" else []
