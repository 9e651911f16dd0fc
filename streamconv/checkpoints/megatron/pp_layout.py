"""The text of Megatron's --pipeline-model-parallel-layout, such as `Et*3|(tt|)*29m|L`."""

import functools
import re
from collections.abc import Sequence

ARG = "pipeline_model_parallel_layout"
LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
LONGEST = 20_000  # letters, with every repeat written out


@functools.lru_cache(16)
def stages(text: str) -> tuple[str, ...]:
    """The letters of each virtual stage, in the order that they run. Raises ValueError for a text that is too long."""
    text = text.replace(",", "")
    for repeat in r"\(([^()]+)\)\*(\d{1,9})", r"(.)\*(\d{1,9})":
        if len(text) > LONGEST or sum(len(part) * int(times) for part, times in re.findall(repeat, text)) > LONGEST:
            raise ValueError(f"it has more than {LONGEST:,} letters")
        text = re.sub(repeat, lambda found: found[1] * int(found[2]), text)
    return tuple(text.split("|"))


def checked_stages(text: str, layers: int, prediction_layers: int) -> tuple[str, ...]:
    """The stages of a layout for such a model. Raises ValueError with the reason why Megatron would reject it."""
    found = stages(text)
    letters = "".join(found)
    if not re.fullmatch("Et*m*L", letters) or not found[0].startswith("E") or not found[-1].endswith("L"):
        raise ValueError(
            "it must have E for the embedding, a t for each layer, an m for each prediction layer and L for the loss, "
            "in that order, with | between stages"
        )
    for letter, count, what in ("t", layers, "layers"), ("m", prediction_layers, "prediction layers"):
        if letters.count(letter) != count:
            raise ValueError(f"it has {letters.count(letter)} {what} ({letter}), and the model has {count}")
    if sum("m" in stage for stage in found) > 1:
        raise ValueError("its prediction layers (m) must share one stage")
    return found


def layers_by_stage(text: str) -> tuple[int, ...]:
    return tuple(stage.count("t") for stage in stages(text))


def of_stage_layers(counts: Sequence[int], prediction_layers: int) -> str:
    """The layout that has these numbers of layers, and any prediction layers on the last stage."""
    return "E" + "|".join("t" * count for count in counts) + "m" * prediction_layers + "L"


def saved(value: object, layers: int, prediction_layers: int) -> str | None:
    """A run's layout, if it fits the model. Megatron-Bridge saves a list of words for each stage."""
    if isinstance(value, list) and all(isinstance(stage, list) for stage in value):
        value = "|".join("".join(LETTERS.get(str(word).strip().lower(), "?") for word in stage) for stage in value)
    if not isinstance(value, str):
        return None
    try:
        checked_stages(value, layers, prediction_layers)
    except ValueError:
        return None
    return value
