"""Hash routing: in the first layers a table gives each token its experts, and the router only weighs them."""

from collections.abc import Iterator

from streamconv.blocks.compressed_attention import WindowAttention
from streamconv.blocks.moe import Moe
from streamconv.model.architecture import Architecture, SizeOrZero
from streamconv.model.block import MegatronLayout
from streamconv.model.roles import Parameter
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Key

LAYERS, TOKENS = "moe_num_hash_layers", "hash_moe_vocab_size"


class HashedMoe(Moe, frozen=True):
    hash_layers: SizeOrZero = 0
    hash_tokens: SizeOrZero = 0  # the rows of the table, which are never padded as the embedding's are

    ARGS = {
        **Moe.ARGS,
        "hash_layers": Key(LAYERS, 0),
        "hash_tokens": Key(TOKENS, lambda fields: fields.vocab),
    }
    SWITCHES = {LAYERS: 0}

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return layer < min(self.hash_layers, arch.layers)

    def like(self, arch: Architecture, layer: int) -> int:
        return layer  # a prediction layer's router always chooses

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        """Yields the plain block's tensors, with the table in place of the buffer that steers the choice."""
        yield from (parameter for parameter in super().parameters(arch) if parameter.is_trained)
        yield Parameter("router_table", (self.hash_tokens, self.top_k), is_trained=False, precision="kept")

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        yield from super().contradictions(arch)
        if not arch.streams:
            yield "hash_layers", "is known only for a model with hyper-connections"
        if self.hash_layers > arch.layers:
            yield "hash_layers", f"({self.hash_layers}) is more than the {arch.layers} layers"

    def summary(self, arch: Architecture) -> str:
        own = f"hash routing in {self.hash_layers} layers"
        return own if self.hash_layers < arch.layers else f"{super().summary(arch)}, {own}"

    def layout_problems(self, arch: Architecture, layout: MegatronLayout) -> Iterator[str]:
        yield from super().layout_problems(arch, layout)
        if layout.is_hybrid and layout.stage_layers and layout.stage_layers[0] < 2 * self.hash_layers:
            yield (
                f"Only Megatron's first stage has the tokens, by which the first {self.hash_layers} layers route. "
                f"Give --first-stage-layers or --pp-layout so that it has at least {self.hash_layers}."
            )

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield from super().megatron(arch, layout)
        yield Rule("mlp.router.tid2eid", ("router_table",), bare=True)

    def megatron_notes(self, arch: Architecture) -> Iterator[str]:
        yield (
            "Megatron-LM gives the table that routes tokens a row for each token of its tokenizer, so it loads this "
            f"model only with a tokenizer of exactly {self.hash_tokens:,}. Megatron-Bridge takes any."
        )

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return bool(args.get(LAYERS)) and WindowAttention.is_in_args(args)
