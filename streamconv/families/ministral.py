"""Ministral: Mistral with a list of the layers that have the window."""

from streamconv.families.mistral import MISTRAL
from streamconv.families.spellings import windows
from streamconv.model.family import BridgeImport

MINISTRAL = MISTRAL.variant(
    model_type="ministral",
    architecture="MinistralForCausalLM",
    since=(0, 2),
    bridge=BridgeImport(has_converter=False),
    settings={"windows": windows(4096, slides=lambda config, layer: True)},
)
