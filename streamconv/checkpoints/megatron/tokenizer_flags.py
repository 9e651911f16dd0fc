"""The Megatron flags that name an output's tokenizer."""

from streamconv.checkpoints.megatron.flag_spelling import as_flag
from streamconv.checkpoints.megatron.run_tokens import END_TOKEN
from streamconv.checkpoints.side_files.names import FAST_TOKENIZER, TOKENIZER_CONFIG
from streamconv.model.block import Args
from streamconv.model.model import Model

TOKENIZER_ARGS = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "tiktoken_pattern")


def tokenizer_flags(model: Model, args: Args) -> list[str]:
    size = f"--vocab-size {model.arch.vocab}"
    # Megatron saves the list of its TikTokenizer as tokenizer.json, which transformers cannot load.
    is_tiktoken = args.get("tokenizer_type") == "TikTokenizer" and TOKENIZER_CONFIG not in model.files
    if model.files.keys() & {FAST_TOKENIZER, TOKENIZER_CONFIG} and not is_tiktoken:
        return ["--tokenizer-type HuggingFaceTokenizer", '--tokenizer-model "$CHECKPOINT"', size]
    if args.get("tokenizer_model") or args.get("vocab_file"):
        return [*(line for key in TOKENIZER_ARGS if (line := as_flag(key, args.get(key)))), size]
    lines = ["--tokenizer-type NullTokenizer  # the source had no tokenizer: give yours", size]
    if type(end := args.get(END_TOKEN)) is int:
        lines.append(f"--null-tokenizer-eod-id {end}  # before megatron-core 0.18, give --vocab-size {end} instead")
    return lines
