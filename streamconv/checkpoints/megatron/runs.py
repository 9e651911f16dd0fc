"""What a Megatron target keeps of a Megatron source, besides its tensors."""

from typing import Any

from msgspec import Struct

from streamconv.checkpoints.megatron.layout import Layout
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger
from streamconv.storage import File
from streamconv.tensors import Tensor

RESHARDABLE = "fully_reshardable"


class Progress(Struct, frozen=True):
    """The training state that is not the size of the model. The dense optimizer comes before the experts'."""

    optimizers: list[dict[str, Any]]
    beside: dict[str, Any]
    is_distributed: bool


class BridgeSave(Struct, frozen=True):
    """What Megatron-Bridge saves beside the tensors."""

    run_config: dict[str, Any]
    train_state: File | None


class Run(Struct, frozen=True):
    args: Args
    layout: Layout
    iteration: int | None
    progress: Progress | None
    knows_vocab: bool  # if not, the padding counts as tokens
    bridge: BridgeSave | None = None
    originals: dict[str, dict[str, Tensor]] = {}  # see `shifts`


def common_state(progress: Progress, arch: Architecture, layout: Layout, ledger: Ledger) -> dict[str, Any]:
    """The training state besides the tensors, as Megatron expects it at this layout.

    Experts have an optimizer of their own if their ranks are not the dense ones.
    """
    parts = progress.optimizers[:1]
    if arch.has_experts and (layout.ep > 1 or layout.etp != layout.tp):
        if len(progress.optimizers) > 1:
            parts += progress.optimizers[1:]
        else:
            parts.append(_for_experts(parts[0], arch))
    if arch.has_experts:
        fits = "EP above 1, or ETP other than TP" if len(parts) > 1 else "EP 1 and ETP equal to TP"
        ledger.notes.append(
            f"Megatron loads this optimizer state with {fits}. For the other case, convert with that --ep."
        )
    metadata: dict[str, Any] = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    if progress.is_distributed:
        parts = [part | {"param_state_sharding_type": RESHARDABLE} for part in parts]
        metadata["distrib_optim_sharding_type"] = RESHARDABLE
    return progress.beside | {
        "optimizer": dict(enumerate(parts)) if len(parts) > 1 else parts[0],
        "content_metadata": metadata,
    }


def _for_experts(dense: dict[str, Any], arch: Architecture) -> dict[str, Any]:
    """Derives the experts' optimizer from the dense one, with the groups that the experts' parameters were in."""
    from streamconv.checkpoints.megatron import param_groups

    inner = dense.get("optimizer", dense)
    inner = inner | {"param_groups": param_groups.for_experts(inner["param_groups"], arch.mlp_bias)}
    return dense | {"optimizer": inner} if "optimizer" in dense else inner
