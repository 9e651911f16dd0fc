"""A rule's steps compose, for weight and bias and for any number of experts. Plain torch says what each must give."""

import pytest
import torch

from streamconv.errors import RefusedError
from streamconv.families.llama import LLAMA
from streamconv.model.roles import Parameter, Role
from streamconv.model.rules import COLUMNS, ROWS, Rule, bind, state_dict
from streamconv.model.steps import Arithmetic
from streamconv.tensors import stack
from tests.eager import eager, lazy
from tests.model.own_family import Times

ARCH = LLAMA.dialect.read({"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 12}, "the config")
ROWS_OF = {"a": 12, "b": 6}


def parameters(experts=0):
    shapes = {
        (module, param): (rows, 5) if param == "weight" else (rows,)
        for module, rows in ROWS_OF.items()
        for param in ("weight", "bias")
    }
    return {Role(*role, 0): Parameter(role[0], shape, role[1], experts) for role, shape in shapes.items()}


def random_tensors(experts=0):
    generator = torch.Generator().manual_seed(0)
    return {role: torch.randn(p.whole_shape, generator=generator) for role, p in parameters(experts).items()}


def lazily(tensors, experts):
    return {role: stack([*map(lazy, tensor)]) if experts else lazy(tensor) for role, tensor in tensors.items()}


@pytest.mark.parametrize("experts", [0, 1, 4])
@pytest.mark.parametrize(("groups", "count"), [(1, 1), (3, 3), (6, 6), ("kv_heads", 3)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("factor", [None, 2])
def test_fusing_transposing_and_arithmetic_compose(experts, groups, count, transposed, factor):
    def expected(a, b):
        fused = torch.cat([part for pair in zip(a.chunk(count), b.chunk(count), strict=True) for part in pair])
        return (fused.T if transposed and fused.ndim == 2 else fused) * (factor or 1)

    steps = Arithmetic(Times(factor), Times(1 / factor)) if factor else ()
    rule, tensors = Rule("ab", ("a", "b"), groups, transposed=transposed, stored_as=steps), random_tensors(experts)
    for stored in bind([rule], ARCH, "the test", parameters(experts)):
        a, b = (tensors[role] for role in stored.roles)
        wanted = torch.stack([*map(expected, a, b)]) if experts else expected(a, b)
        assert stored.shape == wanted.shape and torch.equal(eager(stored.pack(lazily(tensors, experts))), wanted)
        back = stored.unpack(lazy(wanted))
        assert all(torch.equal(eager(back[role]), tensors[role]) for role in stored.roles)


def test_arithmetic_that_is_undone_and_done_again_rounds_nothing():
    step, values = Arithmetic(Times(3), Times(1 / 3)), torch.randn(1000).bfloat16()
    assert torch.equal(eager(step.pack(step.unpack(lazy(values)))), values)
    assert not torch.equal(eager(step.pack(lazy(eager(step.unpack(lazy(values)))))), values)


@pytest.mark.parametrize(
    ("rule", "names"),
    [
        (Rule("x.{layer}"), ["x.0.weight", "x.0.bias"]),
        (Rule("x", bare=True), ["x", "x_bias"]),
        (Rule("x.norm_{param}"), ["x.norm_weight", "x.norm_bias"]),
        (Rule("x.{expert}"), ["x.0.weight", "x.0.bias", "x.1.weight", "x.1.bias"]),
    ],
)
def test_weight_and_bias_have_names_of_their_own_and_an_expert_stays_together(rule, names):
    stored = bind([Rule(rule.name, ("a", "b"), bare=rule.bare)], ARCH, "the test", parameters(2))
    assert list(state_dict(stored, lazily(random_tensors(2), 2))) == names


@pytest.mark.parametrize(
    ("split", "transposed", "axes"), [(ROWS, False, [0, 0]), (COLUMNS, False, [1, None]), (ROWS, True, [1, 0])]
)
def test_tp_cuts_the_axis_that_the_rule_names_wherever_it_is_stored(split, transposed, axes):
    stored = bind([Rule("x", ("a", "b"), split=split, transposed=transposed)], ARCH, "the test", parameters())
    assert [one.split_axis for one in stored] == axes


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ([Rule("x", ("a",))], "no place for this model's b"),
        ([Rule("x", ("a", "b"), groups=4)], "in 4 groups"),
        ([Rule("x", ("a", "b"), groups="kv_head")], "no setting with a count"),
        ([Rule("x", ("a",)), Rule("x", ("b",))], "one name"),
    ],
)
def test_rules_that_do_not_fit_are_refused(rules, cause):
    with pytest.raises(RefusedError, match=cause):
        bind(rules, ARCH, "the test", parameters())
