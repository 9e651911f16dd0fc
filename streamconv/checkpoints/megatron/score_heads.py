"""A run whose output layer gives scores. Only ms-swift says so in its args; for the others, the tensor shows it."""

from typing import NamedTuple

from streamconv.blocks import score
from streamconv.blocks.score import Score
from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.model.classifiers import ENDINGS, scored_by
from streamconv.model.family import Family
from streamconv.model.ledger import Ledger


class OutputLayer(NamedTuple):
    """The output layer as it is stored, on one rank if each has a file. Without one, it has no rows."""

    rows: int
    has_bias: bool


def args_for(layer: OutputLayer, args: Args, by_config: Architecture | None, job: Job, ledger: Ledger) -> Args:
    """The args that describe the run's scores. A language model has none.

    Only a single row is taken for scores on its own evidence. Any other count may be a damaged head.
    """
    is_stated = Score.is_in_args(args)
    if args.get(score.TASK) is not None and not is_stated:
        return {}
    in_config = by_config.block(Score) if by_config else Score()
    if not (is_stated or layer.rows == 1 or (in_config.scored and layer.rows == in_config.labels)):
        return {}
    scored = scored_by(job.hf_class) or (score.TASKS[args[score.TASK]] if is_stated else in_config.scored)
    labels = (args.get(score.LABELS) if is_stated else None) or in_config.labels or layer.rows
    if not scored:
        scored = "token"
        ledger.notes.append(
            "The output layer has one row, so this is a critic or a reward model. It is read as a score for each "
            f"token. For one score of the whole text, export it with --hf-class and its ...{ENDINGS['sequence']} class."
        )
    task = next(word for word, meaning in score.TASKS.items() if meaning == scored)
    return {score.TASK: task, score.LABELS: labels, score.BIAS: layer.has_bias}


def config_changes(
    arch: Architecture, by_config: Architecture, family: Family, job: Job, ledger: Ledger
) -> dict[str, object]:
    """The settings that a config takes from a run with scores: trainers keep that of the model they began with."""
    ours, theirs = arch.block(Score), by_config.block(Score)
    is_free = not theirs.scored or ours.scored == theirs.scored or bool(scored_by(job.hf_class))
    if not ours.scored or ours == theirs or not is_free or theirs.labels not in (0, ours.labels):
        return {}
    changes: dict[str, object] = {
        "scored": ours.scored,
        "labels": ours.labels,
        "score_bias": ours.score_bias,
        "tied": False,
    }
    if family.dialect.cannot_express(by_config.having(**changes)):
        return {}
    ledger.notes.append(
        f"The run gives {ours.summary(arch)}, {'with' if ours.score_bias else 'without'} a bias, so {CONFIG} now "
        f"describes such a {family.class_for(arch)}."
    )
    return changes
