"""`verify --logits`: the written files, loaded by transformers, compute what a reference computes.

It is the one check that holds a model in memory.
"""

import json
from pathlib import Path
from typing import Any

import psutil

from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.containers import safetensors
from streamconv.errors import RefusedError, some
from streamconv.sizes import format_size
from streamconv.storage import local

try:
    import torch
    import transformers
    from safetensors.torch import load_file
except ModuleNotFoundError as error:
    raise RefusedError(f"--logits needs {error.name}. Install streamconv with its `logits` extra.") from None

HEADROOM = 1.3


def compare_logits(folder: str, reference: str, atol: float) -> tuple[float | None, list[str]]:
    """Returns the largest difference between the output's logits and the reference's, and any problems."""
    files = [] if "://" in folder else sorted(Path(folder).glob("model*.safetensors"))
    if not files or not Path(folder, CONFIG).exists():
        raise RefusedError("--logits needs an hf output in a local folder. Convert to one, or use `streamconv diff`.")
    needed = 4 * HEADROOM * sum(t.numel for file in files for t in safetensors.index(local.stat(str(file))).values())
    if needed > (free := _free_memory()):
        raise RefusedError(
            f"--logits holds the model in fp32, which needs {format_size(needed)} of memory, and {format_size(free)} "
            "is free. Use a larger machine, or `verify --source`, which streams."
        )
    transformers.utils.logging.disable_progress_bar()
    config = json.loads(Path(folder, CONFIG).read_bytes())
    inputs, expected = _reference(reference, config)
    logits, problems = _forward(folder, config, inputs)
    if problems or logits.shape != expected.shape:
        return None, problems or [f"The logits have the shape {list(logits.shape)}, and REF's {list(expected.shape)}."]
    gap = float((logits - expected).abs().nan_to_num(float("inf"), float("inf")).max())
    return gap, [] if gap <= atol else [f"The logits differ from REF's by more than {atol:g}."]


def _reference(location: str, config: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    path = Path(location).expanduser()
    if path.is_file():
        names = safetensors.index(local.stat(str(path)))
        if not {"input_ids", "logits"} <= names.keys():
            raise RefusedError(f"{location} must hold `input_ids` and `logits`, and it has {some(list(names))}.")
        stored = load_file(path)
        return {key: stored[key] for key in ("input_ids", "attention_mask") if key in stored}, stored["logits"].float()
    if not path.is_dir() and not location.startswith("hf://"):
        raise RefusedError(f"--logits {location} does not exist. Give an hf checkpoint or a safetensors file.")
    vocab = config.get("vocab_size") or config.get("text_config", {}).get("vocab_size", 2)
    ids = torch.randint(vocab, (2, 16), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    name, _, revision = location.removeprefix("hf://").partition("@") if not path.is_dir() else (str(path), "", "")
    expected, problems = _forward(name, config, inputs, revision=revision or None)
    if problems:
        raise RefusedError(*(f"REF is no sound reference. {problem}" for problem in problems))
    return inputs, expected


def _model_class(config: dict[str, Any]) -> Any:
    named = getattr(transformers, str((config.get("architectures") or [""])[0]), None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    return named if is_model else transformers.AutoModelForCausalLM


def _forward(location: str, config: dict[str, Any], inputs: dict[str, Any], **options: Any) -> tuple[Any, list[str]]:
    """Loads a model in transformers, and returns its logits and any loading problems. Remote code never runs."""
    try:
        own, _ = transformers.PretrainedConfig.get_config_dict(location, **options)
        surrounds_output = "text_config" in own and "text_config" not in config
        model, loading = _model_class(own if surrounds_output else config).from_pretrained(
            location, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
        )
        with torch.no_grad():
            logits = model.eval()(**inputs).logits
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise RefusedError(
            f"transformers {transformers.__version__} gives no logits for {location} ({cause})."
        ) from None
    faults = {"missing_keys": "lacks", "unexpected_keys": "has no use for"}
    return logits, [
        f"The loaded model {verb} {some(sorted(loading[key]))}." for key, verb in faults.items() if loading[key]
    ]


def _free_memory() -> int:
    """The bytes of memory available, capped by the container's limit, which may be far below the machine's."""
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = int(text) if limit.exists() and (text := limit.read_text().strip()).isdecimal() else 1 << 62
    return min(int(psutil.virtual_memory().available), allowed)
