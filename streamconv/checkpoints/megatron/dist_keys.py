"""torch_dist: where each tensor lies among the keys."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.checkpoints.megatron import names
from streamconv.checkpoints.megatron.layout import Layout
from streamconv.model.architecture import Architecture
from streamconv.model.rules import StoredTensor
from streamconv.tensors import Shape

COMMON = "common.pt"


class DistKey(NamedTuple):
    """The key of a stored tensor in torch_dist.

    `spellings` are keys that each hold the tensor. If `layers` is not 0, a key stacks that many layers, and this
    DistKey stands for the layer of its role.
    """

    stored: StoredTensor
    spellings: tuple[str, ...]
    layers: int = 0

    @property
    def leading_axes(self) -> Shape:
        return tuple(size for size in (self.layers, self.stored.experts) if size)

    @property
    def shape(self) -> Shape:
        """The shape of all that the key holds, with the axes of layers and experts."""
        return self.leading_axes + self.stored.shape


def dist_keys(arch: Architecture, layer_keys: str) -> Iterator[DistKey]:
    """Yields the key of each stored tensor.

    The first spelling is Transformer Engine's. For a few norms the local layers, which no hybrid has, ask for another.
    """
    te = Layout(experts="stacked", layer_keys=layer_keys)
    local = {named.stored.role: named.stored for named in names.core(arch, replace(te, megatron_impl="local"))}
    has_te_keys = all(block.HAS_TE_KEYS_WHEN_LOCAL for block in arch.used)
    for named in names.core(arch, te):
        stored, role, prefix, layers = named.stored, named.stored.role, "", 0
        spellings = [stored.name(expert="")]
        if not has_te_keys and not te.is_hybrid:
            spellings.append(local[role].name(expert=""))
        elif role.module == "moe_norm" and not te.is_hybrid:
            spellings.append(f"mlp.linear_fc1.layer_norm_{role.param}")
        if prefixes := names.prediction_prefixes(named, arch, te):
            prefix = prefixes[0]
        elif role.layer is not None and layer_keys == "stacked":
            prefix, layers = "decoder.layers.", arch.layers
        elif role.layer is not None:
            prefix = f"decoder.layers.{names.layer_number(role.layer, named.position, te)}."
        yield DistKey(stored, tuple(prefix + name for name in dict.fromkeys(spellings)), layers)
