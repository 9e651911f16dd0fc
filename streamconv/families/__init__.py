"""One short file for each family of transformers. They are discovered automatically."""

from streamconv.model.discovery import defined_in
from streamconv.model.family import Family

FAMILIES = {family.model_type: family for family in defined_in(__name__) if isinstance(family, Family)}
FAMILIES = dict(sorted(FAMILIES.items()))
