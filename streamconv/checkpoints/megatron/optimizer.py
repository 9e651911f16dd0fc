"""The forms that Megatron saves Adam's state in. Each is read by the layout rules of the weights."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from streamconv.blocks import prediction
from streamconv.checkpoints.megatron import buckets, grouped_output, model_space, names, param_groups
from streamconv.checkpoints.megatron.buckets import Parameter
from streamconv.checkpoints.megatron.dist_keys import DistKey
from streamconv.checkpoints.megatron.dist_reading import DistFiles
from streamconv.checkpoints.megatron.layout import Layout, Rank
from streamconv.checkpoints.megatron.names import Named
from streamconv.checkpoints.megatron.placement import Placement, RankKey
from streamconv.checkpoints.megatron.rank_reading import DISTRIBUTED_OPTIMIZER, RankFiles
from streamconv.containers import torch_save
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args, Position
from streamconv.model.roles import EMBEDDING, Role
from streamconv.model.rules import StoredTensor
from streamconv.tensors import DType, Tensor

MASTER, PLAIN_MASTER, MOMENTS = "param", "fp32_param", ("exp_avg", "exp_avg_sq")
BUCKET_KEY = re.compile(
    r"(?:chained_(\d)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_(\d+)\..*\.bucket_idx_(\d+)\.(\w+)"
)

States = dict[str, dict[Role, Tensor]]
# By the kind of state, what a rank holds under a virtual stage's key and a parameter's name.
Local = dict[str, dict[tuple[Rank, str, str], Tensor]]


def chained(saved: Any) -> list[Any]:
    """Splits saved state into the dense optimizer's, and the experts' if they have an optimizer of their own."""
    if isinstance(saved, dict) and 0 in saved and set(saved) <= {0, 1}:
        return [saved[n] for n in sorted(saved)]
    return saved if isinstance(saved, list) else [saved]


def sharding_type(common: dict[str, Any]) -> Any:
    """The name of the distributed optimizer's form in torch_dist, or None. Before 0.13 only the optimizer has it."""
    holders = {
        "distrib_optim_sharding_type": common.get("content_metadata"),
        "param_state_sharding_type": next(iter(chained(common.get("optimizer"))), None),
    }
    return next((holder[key] for key, holder in holders.items() if isinstance(holder, dict) and key in holder), None)


def of_rank_files(saved: RankFiles, args: Args, weights: Mapping[Role, Tensor]) -> tuple[States, list[Any]]:
    """Reads the optimizer's tensors from rank files, and each optimizer's small state.

    Raises ValueError, or a lookup error, if the state does not fit.
    """
    placement, local = saved.placement, defaultdict[str, Any](dict)
    expected = _parameters(placement, weights)
    for rank in saved.layout.ranks():
        parts = chained(saved.state(rank)["optimizer"])
        by_key = {(p.model, p.name): p for p in expected[rank]}
        in_order = [
            by_key[key, name]
            for (at, key), model in saved.models.items()
            if at == rank
            for name in model
            if (key, name) in by_key
        ]
        if grouped_output.is_listed_as_module(in_order):
            in_order = grouped_output.as_module(in_order)
        flat = saved.checkpoint.files.get(f"{saved.layout.folder(rank)}/{DISTRIBUTED_OPTIMIZER}")
        buffers = torch_save.load(flat) if flat else None
        buffers = [buffers] if isinstance(buffers, dict) else buffers
        for number, part in enumerate(parts):
            mine = [p for p in in_order if len(parts) == 1 or p.is_expert == (number > 0)]
            if not mine or (buffers and buffers[number] is None):  # another rank saves the dense state
                continue
            found = _coalesced(mine, buffers[number], rank, in_order, args) if buffers else _plain(mine, part, args)
            for kind, parameter, tensor in found:
                local[kind][rank, parameter.model, parameter.name] = tensor
    stages = [chained(saved.state(rank)["optimizer"]) for rank in saved.layout.ranks()]
    return _gathered(placement, local), [next(filter(None, parts), None) for parts in zip(*stages, strict=True)]


def of_dist_files(
    saved: DistFiles, arch: Architecture, layout: Layout, weights: Mapping[Role, Tensor], only_masters: bool = False
) -> tuple[States, list[Any]]:
    index, parts = saved.index, chained(saved.common["optimizer"])
    unwanted = MOMENTS if only_masters else ()
    if not any(BUCKET_KEY.fullmatch(key) for key in index.shapes):
        prefixes = {m[0] for key in index.shapes if (m := re.match(r"(chained_\d\.)?optimizer\.state\.\w+\.", key))}
        states, is_flat = {}, sharding_type(saved.common) == model_space.FORM
        for kind in {prefix.split(".")[-2] for prefix in prefixes}.difference(unwanted):

            def fetch(dist_key: DistKey, kind: str = kind) -> Tensor | None:
                keys = [
                    prefix + key for prefix in prefixes if prefix.endswith(f".{kind}.") for key in dist_key.spellings
                ]
                key = next((key for key in sorted(keys) if key in index.shapes), None)
                if not key:
                    return None
                state = model_space.unflattened(index.tensor(key), dist_key.shape) if is_flat else index.tensor(key)
                if state.shape != dist_key.shape:
                    raise ValueError(f"{key} has another shape than its weight")
                return state

            # This form is the distributed optimizer's, though it names its masters as the plain one does.
            states[MASTER if is_flat and kind == PLAIN_MASTER else kind] = saved.gather(arch, fetch)
        return states, parts
    if not layout.stage_layers:
        raise ValueError("the args do not say which layers each stage had")
    placement = Placement(arch.having(vocab=saved.vocab_rows), layout)
    states = grouped_output.in_either_order(
        lambda is_module: _of_buckets(saved, placement, weights, unwanted, is_module), weights, MASTER
    )
    small = []
    for number, part in enumerate(parts):  # every rank saved the same groups and loss scaler
        holder = re.compile(rf"(chained_{number}\.)?optimizer\.distributed\.\w+\.(optimizer|grad_scaler)/.*")
        objects = {found[2]: key for key in sorted(index.objects, reverse=True) if (found := holder.fullmatch(key))}
        small.append(part | {name: index.load(key)[0] for name, key in objects.items()})
    return states, small


def _of_buckets(
    saved: DistFiles, placement: Placement, weights: Mapping[Role, Tensor], unwanted: Sequence[str], is_module: bool
) -> States:
    """The state in a torch_dist save's flat buffers. For `is_module`, see `grouped_output`."""
    index, parts, layout = saved.index, chained(saved.common["optimizer"]), placement.layout
    local = defaultdict[str, Any](dict)
    keys: dict[tuple[int, int], dict[str, dict[int, dict[int, str]]]] = defaultdict(dict)
    for key in index.shapes:
        if (found := BUCKET_KEY.fullmatch(key)) and found[5] not in unwanted:
            number, group, buffer, bucket = (int(value or 0) for value in found.groups()[:4])
            keys[number, group].setdefault(found[5], {}).setdefault(buffer, {})[bucket] = key
    for rank, parameters in _parameters(placement, weights).items():
        parameters = [p for p in parameters if not names.is_second_name(p.name, layout)]
        parameters.sort(key=lambda p: (len(p.model), p.model, p.order))
        parameters = grouped_output.as_module(parameters) if is_module else parameters
        groups = rank.pp * layout.tp + rank.tp, (rank.pp * layout.ep + rank.ep) * layout.etp + rank.tp % layout.etp
        for number, group in enumerate(groups[: len(parts)]):
            stages = _by_buffer([p for p in parameters if len(parts) == 1 or p.is_expert == (number > 0)])
            for kind, buffers in keys.pop((number, group), {}).items():  # EP ranks share the dense one
                for mine, (_, held) in zip(stages, sorted(buffers.items()), strict=True):
                    for parameter, tensor in buckets.unpack(mine, [index.tensor(held[n]) for n in sorted(held)]):
                        local[kind][rank, parameter.model, parameter.name] = tensor
    if keys:
        raise ValueError("it has buckets of ranks that the args do not account for")
    return _gathered(placement, local)


def _parameters(placement: Placement, weights: Mapping[Role, Tensor]) -> dict[Rank, list[Parameter]]:
    arch, found = placement.arch, defaultdict(list)
    shares = placement.layout.pp > 1 and bool(arch.tied or arch.prediction_layers)
    for named in placement.named:
        stored = named.stored
        if arch.parameters[stored.role].is_trained:
            shape, is_shared = placement.part_shape(stored), shares and stored.role == EMBEDDING
            is_fp32 = weights[stored.role].dtype is DType.F32
            for expert, keys in enumerate(placement.keys(named)):
                for key in keys:
                    order = _creation_order(named, key.name, expert, placement.layout)
                    found[key.rank].append(
                        Parameter(key.model, key.name, shape, order, bool(stored.experts), is_shared, is_fp32)
                    )
    return found


def _creation_order(named: Named, name: str, expert: int, layout: Layout) -> tuple[int, ...]:
    """A sort key that puts parameters in the order in which Megatron creates them.

    Megatron creates a tower, the embedding, the decoder with its last norm, the prediction layers, and then the head.
    """
    stored = named.stored
    if named.position <= Position.BEFORE_LAYERS and not name.startswith("output_layer."):
        section = 0
    else:
        section = {"decoder": 1, "mtp": 2}.get(name.partition(".")[0], 3)
    is_last = stored.role.module == prediction.FINAL_NORM
    within = section, stored.role.layer if section == 2 and stored.role.layer else 0, is_last, named.block
    is_bias = stored.role.param != "weight"
    if stored.experts and layout.experts == "sequential":  # each expert is a module; a grouped linear has them all
        return *within, named.first_expert_rule, expert, named.rule, is_bias
    return *within, named.rule, expert, 0, is_bias


def _by_buffer(parameters: Sequence[Parameter]) -> list[list[Parameter]]:
    """Groups the parameters by buffer: there is one for each virtual stage, and another for any that stay fp32."""
    stages = defaultdict(list)
    for parameter in parameters:
        stages[parameter.model, parameter.is_fp32].append(parameter)
    return list(stages.values())


def _coalesced(
    parameters: Sequence[Parameter], saved: dict[Any, Any], rank: Rank, all_on_rank: Sequence[Parameter], args: Args
) -> Iterator[tuple[str, Parameter, Tensor]]:
    """Yields the state in distrib_optim.pt, where a buffer's buckets lie end to end.

    Only the first stage's buffer has several buckets.
    """
    limit = None
    if args.get("overlap_grad_reduce") and not rank.pp:
        limit = args.get("ddp_bucket_size") or max(40_000_000, 1_000_000 * args.get("data_parallel_size", 1))
        if args.get("ddp_num_buckets"):
            limit = sum(prod(p.shape) for p in all_on_rank) // args["ddp_num_buckets"]
    buffers = [saved[key] for key in sorted(key for key in saved if type(key) is int)]
    for mine, by_dtype in zip(_by_buffer(parameters), buffers, strict=True):
        edges = list(
            accumulate(buckets.bucket_sizes(mine, limit if mine[0].model in ("model", "model0") else None), initial=0)
        )
        (buffer,) = by_dtype.values()
        for kind, flat in buffer.items():
            if isinstance(flat, Tensor):
                if flat.shape != (edges[-1],):
                    raise ValueError(f"a buffer has {flat.numel:,} elements, and its parameters need {edges[-1]:,}")
                for parameter, tensor in buckets.unpack(mine, [flat.narrow(0, *span) for span in pairwise(edges)]):
                    yield kind, parameter, tensor


def _plain(
    parameters: Sequence[Parameter], saved: dict[str, Any], args: Args
) -> Iterator[tuple[str, Parameter, Tensor]]:
    """The plain optimizer's state. A group numbers its parameters in the model's order."""
    inner = saved.get("optimizer", saved)
    if "state" not in inner:
        raise ValueError(f"{DISTRIBUTED_OPTIMIZER} is missing beside it")
    groups = inner["param_groups"]
    for number, (group, members) in enumerate(zip(groups, param_groups.members(groups, parameters, args), strict=True)):
        masters = iter(saved["fp32_from_fp16_params"][number]) if "fp32_from_fp16_params" in saved else None
        for parameter, index in zip(members, group["params"], strict=True):
            state = {kind: value for kind, value in inner["state"][index].items() if kind != "step"}
            if masters and not parameter.is_fp32:  # one in fp32 is its own master
                state[PLAIN_MASTER] = next(masters, None)
            for kind, tensor in state.items():
                if tensor.shape != parameter.shape:
                    raise ValueError(f"the {kind} of {parameter.name} has another shape than the weight")
                yield kind, parameter, tensor


def _gathered(placement: Placement, local: Local) -> States:
    states = {}
    for kind, held in local.items():

        def fetch(stored: StoredTensor, replicas: list[RankKey], held: dict[Any, Tensor] = held) -> Tensor | None:
            return next((held[key[:3]] for key in replicas if key[:3] in held), None)

        states[kind] = placement.gather(fetch)
    return states
