"""The place of compressed attention's grouped projection in the optimizer's order, which no setting records.

It is a plain parameter, and so the first of its attention, unless Transformer Engine has BatchedLinear. Then it is a
module, which follows the output projection. The checkpoint's names are the same in both cases.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from streamconv.blocks.compressed_attention import GROUPED_OUT
from streamconv.checkpoints.megatron import master_samples
from streamconv.checkpoints.megatron.buckets import Parameter
from streamconv.model.roles import Role
from streamconv.tensors import Tensor

GROUPED, OUTPUT = "self_attention.linear_o_group_proj", "self_attention.linear_proj.weight"
States = dict[str, dict[Role, Tensor]]


def as_module(parameters: Sequence[Parameter]) -> list[Parameter]:
    """The parameters, with each grouped projection moved to follow its output projection."""
    grouped = {(p.model, p.name.removesuffix(GROUPED) + OUTPUT): p for p in parameters if p.name.endswith(GROUPED)}
    moved = []
    for parameter in parameters:
        if not parameter.name.endswith(GROUPED):
            moved.append(parameter)
        if following := grouped.get((parameter.model, parameter.name)):
            moved.append(following)
    return moved


def is_listed_as_module(in_file: Sequence[Parameter]) -> bool:
    """Whether a rank's file shows the module: Megatron renames its weight, which puts that last in its attention."""
    names = [parameter.name for parameter in in_file if parameter.name.endswith((GROUPED, OUTPUT))]
    return len(names) > 1 and names[0].endswith(OUTPUT) and names[1].endswith(GROUPED)


def in_either_order(read: Callable[[bool], States], weights: Mapping[Role, Tensor], master: str) -> States:
    """The states from `read(is_module)`, in the order in which a grouped projection's master rounds to its weight."""
    role = next((role for role in weights if role.module == GROUPED_OUT), None)
    if role:
        with suppress(ValueError):  # the buckets do not fit this order
            states = read(True)
            finding = master_samples.compare({role: weights[role]}, states.get(master, {}))
            if finding and not finding.problems:
                return states
    return read(False)
