"""A mixture of experts behind a router, perhaps with a shared expert."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import ClassVar

from msgspec.structs import replace

from streamconv.blocks.mlp import mlp_parameters, mlp_rules
from streamconv.model.architecture import Architecture, Size, SizeOrZero, linear
from streamconv.model.block import Args, Block, MegatronLayout, MegatronRule, Position, needs_transformer_engine
from streamconv.model.roles import Parameter
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key, unless_usual

EXPERT_NAMES = {
    "sequential": "mlp.experts.local_experts.{expert}.linear_fc#.{param}",
    "grouped": "mlp.experts.linear_fc#.{param}{expert}",
    "stacked": "mlp.experts.experts.linear_fc#.{param}{expert}",  # in torch_dist, where the number is left empty
}

# These change the routing and no tensor, each unless it has this value. Forced routing is for benchmarks.
EXTRAS = {"moe_apply_probs_on_input": False, "moe_router_force_load_balancing": False, "moe_router_force_biased": 0}
LAYER_FREQ = "moe_layer_freq"
BALANCING = "moe_router_load_balancing_type"
BALANCING_BY_LOSS = ("none", "aux_loss", "seq_aux_loss", "global_aux_loss")  # the other kinds choose the experts


def expert_layers(args: Config, layers: int) -> tuple[int, ...]:
    """The numbers of the layers that have experts, according to Megatron's args."""
    every = args.get(LAYER_FREQ) or 1
    pattern = [n % every == 0 for n in range(layers)] if isinstance(every, int) else every
    return tuple(n for n in range(layers) if pattern[n] and args.get("num_experts"))


def _write_expert_layers(sparse: tuple[int, ...], arch: Architecture) -> Args:
    return Moe.args_for_layers([n in sparse for n in range(arch.layers)])


def _write_normalising(normalises: bool, arch: Architecture) -> Args:
    """Megatron rejects a softmax over the one chosen expert, unless sinkhorn chooses it."""
    moe = arch.block(Moe)
    is_rejected = moe.top_k == 1 and moe.router_score == "softmax" and BALANCING not in arch.extras
    return {"moe_router_pre_softmax": is_rejected or not normalises}


class Moe(Block, frozen=True):
    POSITION = Position.FEED_FORWARD
    LETTER = "E"

    experts: SizeOrZero = 0
    expert_layers: tuple[int, ...] = ()
    expert_ffn: SizeOrZero = 0
    expert_latent: SizeOrZero = 0  # if not 0, the experts work at this width, between two projections
    top_k: SizeOrZero = 0
    normalise_top_k: bool = True
    router_score: str = "softmax"
    router_bias: bool = False  # added to the scores that choose the experts, and not to their weights
    router_scale: float = 1.0
    router_groups: Size = 1
    router_top_groups: Size = 1
    router_group_best: SizeOrZero = 0  # a group's score is the sum of this many of its best experts
    shared_ffn: SizeOrZero = 0
    shared_gate: bool = False
    balance_loss: float = 0.0

    ARGS = {
        "experts": Key("num_experts", 0),
        "expert_layers": Derived(LAYER_FREQ, lambda args, f: expert_layers(args, f.layers), _write_expert_layers),
        "expert_ffn": Key("moe_ffn_hidden_size", lambda fields: fields.ffn),
        "expert_latent": unless_usual(Key("moe_latent_size", 0)),
        "top_k": Key("moe_router_topk", 2),
        "router_score": Key("moe_router_score_function", "softmax"),
        "normalise_top_k": Derived(
            "moe_router_pre_softmax",
            lambda args, f: not args.get("moe_router_pre_softmax") if f.router_score == "softmax" else f.top_k > 1,
            _write_normalising,
        ),
        "router_bias": Key("moe_router_enable_expert_bias", False),
        "router_scale": Key("moe_router_topk_scaling_factor", 1.0, null=1.0),
        "router_groups": Key("moe_router_num_groups", 1, null=1),
        "router_top_groups": Derived(
            "moe_router_group_topk",
            lambda args, fields: args.get("moe_router_group_topk") or fields.router_groups,
            lambda count, arch: {"moe_router_group_topk": count if count < arch.router_groups else None},
        ),
        "router_group_best": Derived("moe_router_topk", lambda args, fields: fields.top_k // fields.router_top_groups),
        "shared_ffn": Key("moe_shared_expert_intermediate_size", 0, null=0),
        "shared_gate": Key("moe_shared_expert_gate", False),
        "balance_loss": Derived(
            "moe_aux_loss_coeff",
            lambda args, fields: weight if isinstance(weight := args.get("moe_aux_loss_coeff"), float) else 0.0,
            lambda weight, arch: {"moe_aux_loss_coeff": weight},
        ),
    }
    ONLY_ARGS: ClassVar[Mapping[str, object]] = {"moe_use_norm_before_up_proj": False}
    # How the router trains. Dropped tokens and jitter are no part of the trained model, and an export notes them.
    INERT_ARGS = (
        *("moe_z_loss_coeff", "moe_router_bias_update_rate", "moe_router_skip_muon", "moe_enable_routing_replay"),
        *("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor", "moe_pad_expert_input_to_capacity"),
        *("moe_token_drop_policy", "moe_token_dropping", "moe_input_jitter_eps", "moe_per_layer_logging"),
    )

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(self.experts) and layer in self.expert_layers

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        """Yields the norm, the router, the experts and the shared expert.

        The router's bias keeps its dtype, as it is added to scores that differ in the third digit. A router with such a
        bias keeps a wider dtype too.
        """
        yield from arch.norm_parameters("moe_norm", arch.hidden)
        for parameter in linear("router", self.experts, arch.hidden, arch.mlp_bias):
            yield replace(parameter, precision="kept_if_wider") if self.router_bias else parameter
        if self.router_bias:
            yield Parameter("router_bias", (self.experts,), is_trained=False, precision="kept")
        if self.expert_latent:
            yield from linear("to_experts", self.expert_latent, arch.hidden, arch.mlp_bias)
            yield from linear("from_experts", arch.hidden, self.expert_latent, arch.mlp_bias)
        yield from mlp_parameters("experts", self.expert_ffn, arch, self.experts, self.expert_latent)
        if self.shared_ffn:
            yield from mlp_parameters("shared", self.shared_ffn, arch)
            if self.shared_gate:
                yield from linear("shared_gate", 1, arch.hidden)

    def idle_settings(self, arch: Architecture) -> Collection[str]:
        if self.router_top_groups >= self.router_groups:
            return "balance_loss", "router_groups", "router_top_groups", "router_group_best"
        return ("balance_loss",)

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if self.top_k > self.experts:
            yield "top_k", f"({self.top_k}) is more than the {self.experts} experts"

    def summary(self, arch: Architecture) -> str:
        return f"top {self.top_k} of {self.experts} experts"

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        return {"shared expert units": self.shared_ffn}

    def layout_problems(self, arch: Architecture, layout: MegatronLayout) -> Iterator[str]:
        if arch.mlp_bias and layout.etp > 1:
            yield "Megatron cannot cut experts that have biases. Give --etp 1."
        if self.expert_latent:
            yield from needs_transformer_engine("latent experts", layout)

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield Rule("pre_mlp_layernorm", ("moe_norm",))
        yield Rule("mlp.router", ("router",))
        yield Rule("mlp.router.expert_bias", ("router_bias",), bare=True)
        yield MegatronRule("mlp.fc1_latent_proj", ("to_experts",), has_extra_state=True)
        yield MegatronRule("mlp.fc2_latent_proj", ("from_experts",), has_extra_state=True)
        yield from mlp_rules("experts", EXPERT_NAMES[layout.experts], layout.etp)
        yield Rule("mlp.shared_experts.gate_weight", ("shared_gate",), bare=True)
        yield from mlp_rules("shared", "mlp.shared_experts.linear_fc#", layout.tp)

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return bool(args.get("num_experts"))

    @classmethod
    def args_for_layers(cls, has_block: Sequence[bool]) -> Args:
        return {LAYER_FREQ: 1 if all(has_block) else [int(has) for has in has_block]}

    @classmethod
    def extras(cls, args: Config, fields: Fields) -> Args:
        extras = {key: args[key] for key, usual in EXTRAS.items() if args.get(key) not in (None, usual)}
        balancing = args.get(BALANCING) or "none"
        if any(kind not in BALANCING_BY_LOSS for kind in (balancing if isinstance(balancing, list) else [balancing])):
            extras[BALANCING] = balancing
        return extras if fields.experts else {}

    def launch_args(self, arch: Architecture, args: Args) -> Args:
        is_flex = args.get("moe_token_dispatcher_type") == "flex"
        return {
            "moe_flex_dispatcher_backend": args.get("moe_flex_dispatcher_backend") if is_flex else None,
            "moe_token_dispatcher_type": args.get("moe_token_dispatcher_type") or "alltoall",
            "moe_router_dtype": args.get("moe_router_dtype", "fp32" if self.router_bias else None),
            "sequence_parallel": args["tensor_model_parallel_size"] > 1 and args["transformer_impl"] != "local",
            "bias_dropout_fusion": False if arch.mlp_bias else None,  # grouped experts with biases reject it
        }

    def export_notes(self, arch: Architecture, args: Args) -> Iterator[str]:
        for key in "moe_expert_capacity_factor", "moe_expert_rank_capacity_factor":
            if args.get(key):
                yield f"The run dropped tokens beyond {key}. Outside Megatron none are."
        if args.get("moe_input_jitter_eps"):
            yield "The run added noise to the router's input (moe_input_jitter_eps). The output adds none."
