"""The Megatron flags that name an output's tokenizer."""

from streamconv.checkpoints.megatron.flag_spelling import as_flag
from streamconv.model.block import Args
from streamconv.model.model import Model

TOKENIZER_ARGS = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "tiktoken_pattern")


def tokenizer_flags(model: Model, args: Args) -> list[str]:
    size = f"--vocab-size {model.arch.vocab}"
    if model.files.keys() & {"tokenizer.json", "tokenizer_config.json"}:
        return ["--tokenizer-type HuggingFaceTokenizer", '--tokenizer-model "$CHECKPOINT"', size]
    if args.get("tokenizer_model") or args.get("vocab_file"):
        return [*(line for key in TOKENIZER_ARGS if (line := as_flag(key, args.get(key)))), size]
    return ["--tokenizer-type NullTokenizer  # the source had no tokenizer: give yours", size]
