"""The files that travel with no flag, by their names. It is an allowlist, so that nothing private is copied."""

from streamconv.storage import File, Folder
from streamconv.strays import TEMPLATES

TOKENIZER_CONFIG, FAST_TOKENIZER = "tokenizer_config.json", "tokenizer.json"
GENERATION_CONFIG, ADAPTER_CONFIG = "generation_config.json", "adapter_config.json"
MODULES = "modules.json"  # what sentence-transformers computes with after the model
SWIFT_ARGS = "args.json"
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")
TOKENIZER_PARTS = {
    *(TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "merges.txt", "normalizer.json", "dict.txt"),
    *("emoji.json", "byte_maps.json", "word_shape.json", "word_pronunciation.json"),
}


def is_vocabulary(name: str) -> bool:
    return (
        name in (FAST_TOKENIZER, "tekken.json", "vocab-src.json", "vocab-tgt.json", "prophetnet.tokenizer")
        or name.startswith("vocab.")
        or name.endswith((".model", ".tiktoken", ".spm"))
        or ".model.v" in name
    )


def is_of_tokenizer(name: str) -> bool:
    return (
        is_vocabulary(name)
        or name in TOKENIZER_PARTS
        or name.startswith(("chat_template.", f"{TEMPLATES}/"))
        or name.endswith((".jinja", ".codes", "_vocab.json"))
    )


def is_of_model(name: str) -> bool:
    """Whether the file is a config or a licence. An adapter's config would make loaders look for the adapter."""
    is_config = name.endswith("_config.json") and name not in (TOKENIZER_CONFIG, ADAPTER_CONFIG)
    return is_config or name == "config.json" or name.startswith(("LICENSE", "NOTICE"))


def companions_in(folder: Folder) -> dict[str, File]:
    """The files that may travel, or that say which do. Code travels only where a config names it."""
    files = {
        name: file
        for name, file in folder.files.items()
        if is_of_tokenizer(name) or is_of_model(name) or name.endswith(ADAPTER_CONFIG)
    }
    if TEMPLATES in folder.folders:
        files |= {f"{TEMPLATES}/{name}": file for name, file in folder.child(TEMPLATES).files.items()}
    return files
