"""One short file for each family of transformers."""

from streamconv.families.deepseek_v3 import DEEPSEEK_V3, KIMI_K2
from streamconv.families.gpt2 import GPT2
from streamconv.families.llama import LLAMA
from streamconv.families.mistral import MISTRAL
from streamconv.families.mixtral import MIXTRAL
from streamconv.families.mpt import MPT
from streamconv.families.opt import OPT
from streamconv.families.qwen2 import QWEN2
from streamconv.families.qwen2_moe import QWEN2_MOE
from streamconv.families.qwen3 import QWEN3
from streamconv.families.qwen3_moe import QWEN3_MOE

FAMILIES = {
    family.model_type: family
    for family in (LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE, DEEPSEEK_V3, KIMI_K2, OPT, GPT2, MPT)
}
