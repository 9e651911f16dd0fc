"""torch_dist: where each tensor lies among the keys."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.checkpoints.megatron import names
from streamconv.checkpoints.megatron.layout import Layout, needs_te
from streamconv.model.architecture import Architecture
from streamconv.model.block import MegatronRule, Position
from streamconv.model.rules import Rule, StoredTensor
from streamconv.tensors import Shape

COMMON = "common.pt"
LANGUAGE_MODEL = "language_model."  # beside a tower, Megatron-Bridge has this before every other key


class DistKey(NamedTuple):
    """The key of a stored tensor in torch_dist.

    `spellings` are keys that each hold the tensor. If `layers` is not 0, a key stacks that many layers, and this
    DistKey stands for the one numbered `layer`. `extra_states` are the keys of the objects that go with it.
    """

    stored: StoredTensor
    spellings: tuple[str, ...]
    extra_states: tuple[str, ...] = ()
    layers: int = 0
    layer: int = 0

    @property
    def leading_axes(self) -> Shape:
        return tuple(size for size in (self.layers, self.stored.experts) if size)

    @property
    def shape(self) -> Shape:
        """The shape of all that the key holds, with the axes of layers and experts."""
        return self.leading_axes + self.stored.shape


def dist_keys(arch: Architecture, layer_keys: str, language_prefix: str = "") -> Iterator[DistKey]:
    """Yields the key of each stored tensor. Those that are not a tower's begin with `language_prefix`.

    The first spelling is Transformer Engine's. For a few norms the local layers, which no hybrid has, ask for another.
    """
    te = Layout(experts="stacked", layer_keys=layer_keys)
    has_te_keys = all(block.HAS_TE_KEYS_WHEN_LOCAL for block in arch.used)
    in_local_layers = [] if has_te_keys else names.core(arch, replace(te, megatron_impl="local"))
    local = {named.stored.role: named.stored for named in in_local_layers}
    has_local_layers = not (te.is_hybrid or needs_te(arch))
    all_named = names.core(arch, te)
    stacks = _stacks(all_named, arch) if layer_keys == "stacked" else {}
    for named in all_named:
        stored, role, prefix = named.stored, named.stored.role, ""
        layer, layers = 0, 0
        spellings = [stored.name(expert="")]
        if has_local_layers and not has_te_keys:
            spellings.append(local[role].name(expert=""))
        elif has_local_layers and role.module == "moe_norm":
            spellings.append(f"mlp.linear_fc1.layer_norm_{role.param}")
        if prefixes := names.prediction_prefixes(named, arch, te):
            prefix = prefixes[0]
        elif role.layer is not None and layer_keys == "stacked":
            stack = stacks[spellings[0]]
            prefix, layer, layers = "decoder.layers.", stack[role.layer], len(stack)
        elif role.layer is not None:
            prefix = f"decoder.layers.{names.layer_number(role.layer, named.position, arch, te)}."
        if named.position != Position.TOWER:
            prefix = language_prefix + prefix
        keys = tuple(prefix + name for name in dict.fromkeys(spellings))
        extra_states = tuple(name for key in keys for name in names.extra_states(stored, key, is_te=True))
        whole = DistKey(stored, keys, extra_states, layers, layer)
        yield from _in_parts(whole, stored.rule, prefix) if isinstance(stored.rule, MegatronRule) else [whole]


def _stacks(all_named: list[names.Named], arch: Architecture) -> dict[str, dict[int, int]]:
    """For each name within a layer, the layers that have it, each with its place among them."""
    stacks: dict[str, dict[int, int]] = {}
    for named in all_named:
        if (layer := named.stored.role.layer) is not None and layer < arch.layers:
            stack = stacks.setdefault(named.stored.name(expert=""), {})
            stack[layer] = len(stack)
    return stacks


def _in_parts(whole: DistKey, rule: MegatronRule, prefix: str) -> Iterator[DistKey]:
    """Yields the keys of a tensor whose rule names them: one for each role, or one for all."""
    if rule.stacked_at:
        layer, layers = rule.stacked_at
        unnumbered = [
            tuple(key.replace(f".{layer}.", ".", 1) for key in keys) for keys in (whole.spellings, whole.extra_states)
        ]
        whole = DistKey(whole.stored, unnumbered[0], unnumbered[1], layers, layer)
    if not rule.dist_names:
        yield whole
    for name, role, shape in zip(rule.dist_names, whole.stored.roles, whole.stored.shapes, strict=False):
        part = StoredTensor(Rule(name, (role.module,), split=rule.split), (role,), (shape,))
        yield whole._replace(stored=part, spellings=(prefix + part.name(),))
