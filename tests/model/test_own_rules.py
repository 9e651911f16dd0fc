"""Rules, steps and blocks that no shipped family uses give the right values, or a refusal that names the mistake."""

import pytest
import torch

import streamconv
from streamconv.families.llama import LLAMA
from streamconv.families.mixtral import MIXTRAL
from streamconv.model.block import Block, Position
from streamconv.model.roles import Parameter
from streamconv.model.rules import ROWS, Rule
from streamconv.model.settings import Derived, Key
from streamconv.model.steps import Arithmetic, Step
from streamconv.tensors import BandOperation, Operation, computed
from streamconv.tensors.arithmetic import from_float32, to_float32
from tests.eager import same_bits
from tests.models import edit_weights, tiny, weights


class Plus(Operation):
    def __init__(self, amount):
        self.amount = amount

    def compute(self, arrays, inputs, dtype):
        return from_float32(arrays, to_float32(arrays, *inputs[0]) + self.amount, dtype)


MINUS_ONE = Arithmetic(Plus(-1), Plus(1))


def mine(parent, **changes):
    return parent.variant(model_type="mine", architecture="Mine", **changes)


def source_of(name, folder, change=None):
    source = tiny(name).copy(folder / "source", model_type="mine", architectures=["Mine"])
    if change:
        edit_weights(source, change)
    return source


def rank_file(out):
    return next(out.glob("*/mp_rank_00*/*.pt"))


def first_rank(out):
    state = torch.load(rank_file(out), weights_only=False)["model"]
    return {name: tensor for name, tensor in state.items() if not name.endswith("_extra_state")}


def expert(layer, number, part):
    return f"model.layers.{layer}.block_sparse_moe.experts.{number}.{part}.weight"


def test_a_familys_own_rule_is_not_overridden_by_its_parents_other_form(tmp_path, out):
    def interleave(tensors):
        for layer in range(4):
            gate, up = (torch.stack([tensors.pop(expert(layer, n, w)) for n in range(4)]) for w in ("w1", "w3"))
            tensors[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = torch.stack([gate, up], 2).flatten(1, 2)
            down = torch.stack([tensors.pop(expert(layer, n, "w2")) for n in range(4)])
            tensors[f"model.layers.{layer}.mlp.experts.down_proj"] = down

    rules = {
        ("experts.gate", "experts.up"): Rule("mlp.experts.gate_up_proj", bare=True, groups="expert_ffn"),
        "experts.down": Rule("mlp.experts.down_proj", bare=True),
    }
    family = mine(MIXTRAL, layer=rules)
    streamconv.convert(source_of("mixtral", tmp_path, interleave), out, to="megatron", family=family)
    streamconv.convert(tiny("mixtral").path, tmp_path / "plain", to="megatron")
    assert same_bits(first_rank(out), first_rank(tmp_path / "plain"))


def test_a_variant_can_part_what_its_parent_fuses(tmp_path, out):
    fused = LLAMA.variant(layer={("mlp.gate", "mlp.up"): "mlp.gate_up_proj"})
    family = mine(fused, layer={"mlp.gate": "mlp.gate_proj", "mlp.up": "mlp.up_proj"})
    streamconv.convert(source := source_of("llama", tmp_path), tmp_path / "ranks", to="megatron", family=family)
    streamconv.convert(tmp_path / "ranks", out, to="hf", family=family)
    assert same_bits(weights(out), weights(source))


def test_a_step_gets_one_expert_at_a_time(tmp_path, out):
    class SwapRows(BandOperation):
        rows_together = 2

        def compute(self, arrays, inputs, rows, dtype):
            return arrays.xp.flip(inputs[0].bits.reshape(len(rows) // 2, 2, -1), (1,)).reshape(inputs[0].bits.shape)

    class Swapped(Step):
        def pack(self, tensor):
            return computed(SwapRows(), [tensor], tensor.shape, tensor.dtype)

        unpack = pack

    def swap(tensors):
        for name in [name for name in tensors if name.endswith("w1.weight")]:
            tensors[name] = tensors[name].unflatten(0, (-1, 2)).flip(1).flatten(0, 1)

    family = mine(MIXTRAL, layer={"experts.gate": Rule("block_sparse_moe.experts.{expert}.w1", stored_as=Swapped())})
    streamconv.convert(source := source_of("mixtral", tmp_path, swap), out, to="megatron", ep=2, family=family)
    streamconv.convert(tiny("mixtral").path, tmp_path / "plain", to="megatron", ep=2)
    streamconv.convert(out, tmp_path / "back", to="hf", family=family)
    assert streamconv.diff(out, tmp_path / "plain", family=family).same
    assert same_bits(weights(tmp_path / "back"), weights(source))


def test_arithmetic_works_in_the_wider_dtype_in_both_directions(tmp_path, out):
    small = (torch.arange(40) / 10_000).bfloat16()
    source = source_of("llama", tmp_path, lambda tensors: tensors.update({"model.norm.weight": small}))
    family = mine(LLAMA, modules={"final_norm": Rule("norm", stored_as=MINUS_ONE)})
    streamconv.convert(source, out, to="megatron", dtype="fp32", family=family)
    assert torch.equal(first_rank(out)["decoder.final_layernorm.weight"], small.float() + 1)
    streamconv.convert(out, tmp_path / "back", to="hf", dtype="bf16", family=family)
    assert torch.equal(weights(tmp_path / "back")["model.norm.weight"], (small.float() + 1 - 1).bfloat16())


def with_block(*rules, experts=0):
    """A family whose layers end with two vectors, which Megatron stores by these rules."""

    class Extra(Block, frozen=True):
        POSITION = Position.LAYER_END
        extra: bool = False
        ARGS = {"extra": Key("extra", False)}  # noqa: RUF012

        def is_in(self, arch, layer):
            return self.extra

        def parameters(self, arch):
            return (Parameter(module, (8,), experts=experts) for module in ("a", "b"))

        def megatron(self, arch, layout):
            return rules

    return mine(LLAMA, blocks=(Extra,), settings={"extra": True}, layer={"a": "a", "b": "b"})


def with_vectors(folder, shape=(8,)):
    added = {f"model.layers.{layer}.{name}.weight": torch.ones(shape) for layer in range(4) for name in "ab"}
    return source_of("llama", folder, lambda tensors: tensors.update(added))


@pytest.mark.parametrize("check_finite", [False, True])
def test_a_reshard_does_not_round_through_a_rules_arithmetic(check_finite, tmp_path, out):
    family = with_block(Rule("ab", ("a", "b"), groups=2, split=ROWS, stored_as=MINUS_ONE))
    streamconv.convert(with_vectors(tmp_path), ranks := tmp_path / "ranks", to="megatron", family=family)
    state = torch.load(rank_file(ranks), weights_only=False)
    state["model"]["decoder.layers.0.ab.weight"] = torch.arange(16) * 1e-10  # adding 1 would lose them
    torch.save(state, rank_file(ranks))
    streamconv.convert(ranks, out, to="megatron", tp=2, check_finite=check_finite, family=family)
    assert torch.equal(first_rank(out)["decoder.layers.0.ab.weight"], torch.arange(8) * 1e-10)


@pytest.mark.parametrize(
    ("rules", "experts", "cause"),
    [
        ([Rule("ab", ("a", "b"))], 2, "Put {expert} in the name ab"),
        ([Rule("a", ("a",)), Rule("self_attention.linear_proj", ("b",))], 0, "one name, self_attention.linear_proj"),
        ([Rule("ab", ("a", "b"), split=-1)], 0, "Give ROWS, COLUMNS or None"),
        ([Rule("ab{experts}", ("a", "b"))], 0, "KeyError: 'experts'"),
    ],
)
def test_a_rule_that_megatron_cannot_have_is_refused(rules, experts, cause, tmp_path, out):
    source = with_vectors(tmp_path, (experts, 8) if experts else (8,))
    with pytest.raises(streamconv.RefusedError) as refusal:
        streamconv.convert(source, out, to="megatron", family=with_block(*rules, experts=experts))
    assert cause in str(refusal.value)


@pytest.mark.parametrize("to", ["megatron", "hf"])
def test_a_block_without_tensors_is_not_lost_when_its_family_is_forgotten(to, tmp_path, refused):
    class Scale(Block, frozen=True):
        POSITION = Position.BEFORE_LAYERS
        scale: float = 1.0
        ARGS = {"scale": Key("embedding_multiplier", 1.0)}  # noqa: RUF012

        def parameters(self, arch):
            return iter(())

    family = mine(LLAMA, blocks=(Scale,), settings={"scale": 12.0})
    streamconv.convert(source_of("llama", tmp_path), ranks := tmp_path / "ranks", to="megatron", family=family)
    (ranks / "config.json").unlink()
    assert "(Scale). Give it with --family" in refused(ranks, "--to", to)


@pytest.mark.parametrize("direction", ["from hf", "to hf"])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer": {"attention.o": Rule("self_attn.o_proj", transposed=True)}}, "Did you mean attention.out?"),
        ({"layer": {("attention.q", "attention.key"): "self_attn.qk"}}, "Did you mean attention.k?"),
        ({"layer": {"final_norm": "ln_f"}}, "It belongs in `modules`"),
        ({"modules": {"attention.out": "out"}}, "It belongs in `layer`"),
        ({"blocks": ("Attention",)}, "List the classes"),
    ],
)
def test_a_mistyped_or_misplaced_role_is_refused(changes, cause, direction, tmp_path, out):
    source, to = source_of("llama", tmp_path), "megatron"
    if direction == "to hf":
        streamconv.convert(source, tmp_path / "ranks", to=to, family=mine(LLAMA))
        source, to = tmp_path / "ranks", "hf"
    with pytest.raises(streamconv.RefusedError) as refusal:
        streamconv.convert(source, out, to=to, family=mine(LLAMA, **changes))
    assert cause in str(refusal.value)


def test_an_error_in_a_familys_own_code_is_refused_with_its_line(tmp_path, out):
    streamconv.convert(tiny("llama").path, ranks := tmp_path / "ranks", to="megatron")
    (ranks / "config.json").unlink()
    family = mine(LLAMA, settings={"ffn": Derived("factor", lambda config, fields: config["factor"])})
    with pytest.raises(streamconv.RefusedError, match=r"test_own_rules.py:\d+ \(KeyError: 'factor'\)"):
        streamconv.convert(ranks, out, to="hf", family=family)


@pytest.mark.parametrize("base", [Operation, BandOperation])
@pytest.mark.parametrize(
    "result",
    [lambda bits: bits.view("f4"), lambda bits: bits.astype("i2"), lambda bits: bits[..., :1], lambda bits: None],
    ids=["floats", "narrow bits", "one value", "nothing"],
)
def test_a_kernels_result_of_another_type_or_shape_is_never_stored(base, result, tmp_path, out):
    class Wrong(base):
        def compute(self, arrays, inputs, *rest):
            return result(inputs[0].bits)

    class InBands(Step):
        def pack(self, tensor):
            return computed(Wrong(), [tensor], tensor.shape, tensor.dtype)

        unpack = pack

    step = Arithmetic(Wrong(), Wrong()) if base is Operation else InBands()
    family = mine(LLAMA, modules={"final_norm": Rule("norm", stored_as=step)})
    with pytest.raises(streamconv.FailedError, match="The operation Wrong gave"):
        streamconv.convert(source_of("llama", tmp_path), out, to="megatron", family=family)
    assert not out.exists()


def test_experts_of_two_dtypes_are_shown_and_compared_as_they_are_stored(tmp_path, refused):
    mixed, name = tiny("mixtral").copy(tmp_path / "mixed"), expert(0, 2, "w2")
    edit_weights(mixed, lambda tensors: tensors.update({name: tensors[name].bfloat16()}))
    wide = tiny("mixtral").copy(tmp_path / "wide")
    edit_weights(wide, lambda tensors: tensors.update({name: tensors[name].bfloat16().float()}))
    assert streamconv.diff(mixed, mixed).same and streamconv.diff(mixed, wide, atol=0).same
    assert [found.name for found in streamconv.diff(mixed, wide).tensors] == ["layers.0.experts.2.down.weight"]
    assert streamconv.inspect(mixed).bytes_by_dtype["bf16"] == weights(mixed)[name].nbytes
    assert "Give --dtype" in refused(mixed, "--to", "megatron")


def test_a_megatron_checkpoint_with_experts_of_two_dtypes_converts_with_a_dtype(tmp_path, out):
    streamconv.convert(tiny("mixtral").path, ranks := tmp_path / "ranks", to="megatron")
    state, name = torch.load(rank_file(ranks), weights_only=False), "decoder.layers.0.mlp.experts.linear_fc2.weight2"
    state["model"][name] = state["model"][name].bfloat16()
    torch.save(state, rank_file(ranks))
    streamconv.convert(ranks, out, to="hf", dtype="fp32")
    assert torch.equal(weights(out)[expert(0, 2, "w2")], state["model"][name].float())


def test_config_only_without_a_config_is_refused(tmp_path, refused):
    (tiny("llama").copy(tmp_path / "source") / "config.json").unlink()
    assert "--config-only needs a config.json" in refused(tmp_path / "source", "--to", "hf", "--config-only")
