"""Adam's parameter groups, which Megatron fills by weight decay and learning rate, and saves without names."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from streamconv.checkpoints.megatron.buckets import Parameter
from streamconv.model.block import Args

Group = dict[str, Any]


class Treatment(NamedTuple):
    """What the parameters of a group share."""

    is_decoupled: bool
    wd_mult: float
    is_indexer: bool = False


def members(groups: Sequence[Group], parameters: Sequence[Parameter], args: Args) -> list[list[Parameter]]:
    """Returns the parameters of each group, in the model's order. Raises ValueError if their numbers do not fit."""
    waiting = defaultdict(list)
    are_indexers_apart = any(_of_group(group).is_indexer for group in groups)  # in older releases they are not
    for parameter in parameters:
        is_indexer = are_indexers_apart and ".indexer." in parameter.name
        waiting[_of_parameter(parameter, args)._replace(is_indexer=is_indexer)].append(parameter)
    found = [waiting.pop(_of_group(group), []) for group in groups]
    for group, held in zip(groups, found, strict=True):
        if len(held) != len(group["params"]):
            raise ValueError(f"a parameter group has {len(group['params'])} members where {len(held)} are expected")
    if waiting:
        raise ValueError(f"no parameter group holds {next(iter(waiting.values()))[0].name}")
    return found


def for_experts(dense: Sequence[Group], have_biases: bool) -> list[Group]:
    """Returns the groups of the experts' own optimizer: copies of those that their parameters were in."""
    wanted = [Treatment(False, 1), Treatment(False, 0)] if have_biases else [Treatment(False, 1)]
    return [group | {"is_expert_parallel": True} for group in dense if _of_group(group) in wanted]


def twinning_flag(args: Args) -> str | None:
    """The flag that gave the plain optimizer two groups with equal values, which Megatron's loader takes for one."""
    if args.get("use_distributed_optimizer") is not False:
        return None
    if args.get("rmsnorm_weight_decay_mult") == 1:
        return "--rmsnorm-weight-decay-mult 1"
    has_same_rate = args.get("decoupled_lr") is not None and args["decoupled_lr"] == args.get("lr")
    if has_same_rate and args.get("decoupled_min_lr") in (None, args.get("min_lr")):
        return "--decoupled-lr equal to --lr"
    return None


def respelled(group: Group) -> Group:
    """Returns the group as megatron-core writes it from 0.16 on, which finds no group that has `is_decoupled_lr`."""
    return group | {"is_decoupled_lr": False, "default_config": not _is_decoupled(group)}


def _is_decoupled(group: Group) -> bool:
    return bool(group.get("is_decoupled_lr")) or group.get("default_config") is False


def _of_group(group: Group) -> Treatment:
    return Treatment(_is_decoupled(group), group.get("wd_mult", 1), bool(group.get("is_dsa_indexer")))


def _of_parameter(parameter: Parameter, args: Args) -> Treatment:
    is_vocabulary = parameter.name.endswith(("word_embeddings.weight", "output_layer.weight"))
    return Treatment(is_vocabulary and args.get("decoupled_lr") is not None, _wd_mult(parameter, args))


def _wd_mult(parameter: Parameter, args: Args) -> float:
    name, of_norms = parameter.name, args.get("rmsnorm_weight_decay_mult")
    if (
        of_norms is not None
        and args.get("normalization") == "RMSNorm"
        and name.endswith(("norm.weight", "norm_weight"))
    ):
        return float(of_norms)
    decays_qk_norms = args.get("apply_wd_to_qk_layernorm") or args.get("no_weight_decay_cond_type")
    if decays_qk_norms and ("q_layernorm." in name or "k_layernorm." in name):
        return 1
    # 0.14 and 0.15 spare an embedding that has its own initialisation. They have no option for the QK norms.
    spares_embeddings = args.get("embedding_init_method_std") is not None and "apply_wd_to_qk_layernorm" not in args
    if len(parameter.shape) == 1 or (spares_embeddings and "embedding" in name):
        return 0
    return 1
