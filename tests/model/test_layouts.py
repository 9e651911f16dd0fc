"""Which of Megatron's ranks holds what, and in which order its optimizer has them."""

import pytest

from streamconv.checkpoints.megatron import optimizer
from streamconv.checkpoints.megatron.layout import Layout, Rank
from streamconv.checkpoints.megatron.layout_choice import chosen, layers_by_stage
from streamconv.checkpoints.megatron.placement import Placement
from streamconv.errors import RefusedError
from streamconv.families import FAMILIES
from streamconv.job import Job
from streamconv.model.model import stand_ins
from streamconv.model.rules import bind

SMALL = {"num_hidden_layers": 2, "n_routed_experts": 4, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
SMALL |= {"num_experts_per_tok": 2}
DEEPSEEK = FAMILIES["deepseek_v3"].dialect.read(SMALL, "the config")


def placement(arch=DEEPSEEK, **options):
    return Placement(arch, chosen(Job(source="", **options), arch, None, []))


def held(rank, **options):
    """The module and the shape under each name on that rank."""
    placed = placement(**options)
    keys = [(named.stored, key) for named in placed.named for keys in placed.keys(named) for key in keys]
    return {key.name: (stored.role.module, placed.part_shape(stored)) for stored, key in keys if key.rank == rank}


@pytest.mark.parametrize(
    ("options", "layers", "counts"),
    [
        ({"pp": 4}, 8, (2, 2, 2, 2)),
        ({"pp": 2, "vpp": 2}, 8, (2, 2, 2, 2)),
        ({"pp": 3, "first_stage_layers": 1}, 7, (1, 3, 3)),
        ({"pp": 2, "vpp": 2, "last_stage_layers": 2}, 8, (3, 1, 3, 1)),
        ({"pp": 2, "first_stage_layers": 5, "last_stage_layers": 1}, 6, (5, 1)),
    ],
)
def test_layers_are_dealt_to_the_virtual_stages(options, layers, counts):
    assert layers_by_stage(Layout(**options), layers) == counts


@pytest.mark.parametrize(
    ("options", "folders"),
    [
        ({"tp": 2, "etp": 2}, ["mp_rank_00", "mp_rank_01"]),
        ({"pp": 2, "ep": 2}, ["mp_rank_00_000_000", "mp_rank_00_000_001", "mp_rank_00_001_000", "mp_rank_00_001_001"]),
        ({"tp": 2, "etp": 1, "ep": 2}, ["mp_rank_00_000", "mp_rank_01_001"]),
    ],
)
def test_only_ranks_that_exist_have_a_folder(options, folders):
    layout = Layout(**options)
    assert [layout.folder(rank) for rank in layout.ranks()] == folders


@pytest.mark.parametrize(("impl", "rows"), [("te", (1536, 576)), ("local", (768, 288))])
def test_transformer_engine_keeps_the_latent_down_projections_whole(impl, rows):
    names = held(Rank(1, 0, 0), tp=2, megatron_impl=impl)
    shapes = [names[f"decoder.layers.0.self_attention.linear_{side}_down_proj.weight"][1] for side in ("q", "kv")]
    assert shapes == [(count, 7168) for count in rows]


def test_each_norm_of_a_prediction_layer_keeps_its_meaning_on_both_sides():
    family, ours = FAMILIES["deepseek_v3"], held(Rank(0, 1, 0), pp=2)
    theirs = {stored.role.module: stored.name() for stored in bind(family.forms("")[0], DEEPSEEK, "the family")}
    pairs = {"enorm": "enorm", "hnorm": "hnorm", "final_layernorm": "shared_head.norm", "eh_proj": "eh_proj"}
    for megatron, hf in pairs.items():
        assert theirs[ours[f"mtp.layers.0.{megatron}.weight"][0]] == f"layers.2.{hf}.weight"
    assert "embedding.word_embeddings.weight" in ours


def test_an_expert_has_its_number_within_its_rank():
    names = held(Rank(0, 0, 1), ep=2)
    assert [name[-7:] for name in names if name.startswith("decoder.layers.1.mlp.experts.linear_fc1")] == [
        "weight0",
        "weight1",
    ]


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"num_attention_heads": 6, "num_key_value_heads": 6}, {"tp": 4}, "6 attention heads"),
        ({"intermediate_size": 6}, {"tp": 4}, "6 MLP units"),
        ({"moe_intermediate_size": 6}, {"tp": 4, "etp": 1}, "6 shared expert units"),
        ({"moe_intermediate_size": 6, "n_shared_experts": 2}, {"tp": 4}, "6 expert units"),
        ({"hidden_size": 6}, {"tp": 4}, "6 hidden units"),
        ({"q_lora_rank": 6}, {"tp": 4, "megatron_impl": "local"}, "6 latent query rows"),
        ({}, {"ep": 3}, "4 experts"),
    ],
)
def test_a_size_that_the_ranks_cannot_share_is_named(config, options, cause):
    with pytest.raises(RefusedError, match=f"does not divide {cause}"):
        placement(FAMILIES["deepseek_v3"].dialect.read(SMALL | config, "the config"), **options)


def test_ranks_share_the_kv_groups_or_cut_through_each_evenly():
    config = {"num_attention_heads": 12, "num_key_value_heads": 6, "hidden_size": 48, "intermediate_size": 48}
    llama = FAMILIES["llama"].dialect.read(config, "the config")
    assert [placement(llama, tp=tp).layout.tp for tp in (2, 3, 12)] == [2, 3, 12]
    with pytest.raises(RefusedError, match="--tp 4 does not divide 6 KV groups"):
        placement(llama, tp=4)


def test_the_optimizer_has_parameters_in_the_order_of_transformer_engines_modules():
    by_rank = optimizer._parameters(placement(ep=2), stand_ins(DEEPSEEK))
    parameters = sorted(by_rank[Rank(0, 0, 0)], key=lambda parameter: parameter.order)
    names = [
        parameter.name.removesuffix(".weight") for parameter in parameters if "mtp_model_layer" not in parameter.name
    ]
    assert [name.removeprefix("decoder.layers.1.") for name in names if name.startswith("decoder.layers.1.")] == [
        "input_layernorm",
        "self_attention.linear_proj",
        "self_attention.linear_q_down_proj",
        "self_attention.linear_q_up_proj.layer_norm_weight",
        "self_attention.linear_q_up_proj",
        "self_attention.linear_kv_down_proj",
        "self_attention.linear_kv_up_proj.layer_norm_weight",
        "self_attention.linear_kv_up_proj",
        "pre_mlp_layernorm",
        "mlp.router",
        *(f"mlp.experts.linear_fc{number}.weight{expert}" for number in (1, 2) for expert in (0, 1)),
        "mlp.shared_experts.linear_fc1",
        "mlp.shared_experts.linear_fc2",
    ]
    assert [name for name in names if not name.startswith("decoder.layers") and "transformer_layer" not in name] == [
        "embedding.word_embeddings",
        "decoder.final_layernorm",
        *(f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj", "final_layernorm")),
        "output_layer",
    ]
    assert "transformer_layer" in names[-3]
