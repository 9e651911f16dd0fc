"""One short file for each family of transformers. They are discovered automatically."""

import functools
from collections.abc import Iterator, Mapping

from streamconv.model.discovery import defined_in, modules_of
from streamconv.model.family import Family


class _Families(Mapping[str, Family]):
    """The families that ship, by model_type. One whose file is named after it is found without importing the rest."""

    def __getitem__(self, model_type: str) -> Family:
        return _families_in(model_type).get(model_type) or _families_in(*modules_of(__name__))[model_type]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(_families_in(*modules_of(__name__))))

    def __len__(self) -> int:
        return len(_families_in(*modules_of(__name__)))


@functools.lru_cache(256)
def _families_in(*modules: str) -> dict[str, Family]:
    values = defined_in(__name__, [module for module in modules_of(__name__) if module in modules])
    return {value.model_type: value for value in values if isinstance(value, Family) and value.since}


FAMILIES: Mapping[str, Family] = _Families()
