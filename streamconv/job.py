"""The options of a job, defined once for the command line, job files and the Python API."""

import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Protocol, runtime_checkable

import msgspec
from msgspec import Meta, Struct

from streamconv.errors import RefusedError
from streamconv.sizes import parse_size

Count = Annotated[int, Meta(ge=1, le=1 << 24)]
Bytes = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]
LAYOUT, CONTENT, RUNNING, OUTPUT = "layout", "content", "running", "output"
SPELLINGS = {
    "to": {"torch_dist": "megatron-dist", "huggingface": "hf"},
    "dtype": {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"},
}
SMALLEST_MEMORY = 64 << 20
EXPONENT = r"-?[\d.]+[eE][-+]?\d+"


class Help(NamedTuple):
    """An option's help. `value` is its placeholder in the usage, and says how its text is parsed."""

    group: str
    value: str
    text: str


@runtime_checkable
class FamilyObject(Protocol):
    """A Family, which Python callers may give in place of a file."""

    @property
    def model_type(self) -> str: ...


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    source: Annotated[str, Help("", "SRC", "a folder, one file, hf://org/name[@revision] or s3://bucket/prefix")]
    destination: Annotated[str, Help("", "DST", "a folder or s3://bucket/prefix")] = ""
    to: Annotated[str, Help(CONTENT, "FORMAT", "the format to write; `streamconv formats` lists them")] = ""

    tp: Annotated[Count | None, Help(LAYOUT, "N", "tensor-parallel size")] = None
    pp: Annotated[Count | None, Help(LAYOUT, "N", "pipeline stages")] = None
    vpp: Annotated[Count | None, Help(LAYOUT, "N", "virtual stages on each pipeline rank")] = None
    ep: Annotated[Count | None, Help(LAYOUT, "N", "expert-parallel size")] = None
    etp: Annotated[Count | None, Help(LAYOUT, "N", "tensor-parallel size of the experts (default: as --tp)")] = None
    dp: Annotated[Count | None, Help(LAYOUT, "N", "data-parallel size, which is only recorded")] = None
    first_stage_layers: Annotated[Count | None, Help(LAYOUT, "N", "layers on the first stage")] = None
    last_stage_layers: Annotated[Count | None, Help(LAYOUT, "N", "layers on the last stage")] = None
    pp_layout: Annotated[str | None, Help(LAYOUT, "TEXT", "Megatron's --pipeline-model-parallel-layout")] = None
    vocab_multiple: Annotated[Count | None, Help(LAYOUT, "N", "pad the vocabulary to a multiple (Megatron: 128)")] = (
        None
    )
    extra_vocab: Annotated[Count | None, Help(LAYOUT, "N", "add N tokens, with seeded random rows")] = None
    megatron_impl: Annotated[Literal["te", "local"] | None, Help(LAYOUT, "te|local", "whose names (te)")] = None
    experts: Annotated[
        Literal["grouped", "sequential"] | None, Help(LAYOUT, "grouped|sequential", "how Megatron holds experts")
    ] = None
    layer_keys: Annotated[
        Literal["stacked", "separate", "hybrid"] | None,
        Help(LAYOUT, "stacked|separate|hybrid", "how Megatron's keys hold the layers"),
    ] = None
    max_shard_size: Annotated[Bytes | None, Help(LAYOUT, "SIZE", "the largest shard (5GB)")] = None

    dtype: Annotated[
        Literal["bf16", "fp16", "fp32"] | None, Help(CONTENT, "bf16|fp16|fp32", "default: each tensor keeps its own")
    ] = None
    keep_dtype: Annotated[tuple[str, ...], Help(CONTENT, "GLOB", "tensors that --dtype leaves as they are")] = ()
    drop: Annotated[tuple[str, ...], Help(CONTENT, "GLOB", "leave out these source tensors; may be repeated")] = ()
    weights_only: Annotated[bool, Help(CONTENT, "", "leave the training state behind")] = False
    iteration: Annotated[
        Annotated[int, Meta(ge=0)] | None, Help(CONTENT, "N", "the iteration to read, or an import's own")
    ] = None
    config_only: Annotated[bool, Help(CONTENT, "", "convert the config and no weights")] = False
    family: Annotated[str | FamilyObject | None, Help(CONTENT, "FILE", "a Python file that defines a family")] = None
    hf_config: Annotated[str | None, Help(CONTENT, "DIR", "config and tokenizer for a source that has none")] = None
    set: Annotated[dict[str, Any], Help(CONTENT, "KEY=VALUE", "a key of the Hugging Face config; may be repeated")] = {}
    ignore_setting: Annotated[
        tuple[str, ...], Help(CONTENT, "GLOB", "these unknown or unsupported settings do not matter")
    ] = ()
    tokenizer: Annotated[str | None, Help(CONTENT, "DIR", "this tokenizer, whole, in place of the source's")] = None
    copy: Annotated[tuple[str, ...], Help(CONTENT, "GLOB", "more files to copy with the weights")] = ()
    source_config: Annotated[str | None, Help(CONTENT, "FILE", "the YAML of a Cerebras source")] = None
    hf_class: Annotated[str | None, Help(CONTENT, "NAME", "the transformers class to write")] = None

    workers: Annotated[Count | None, Help(RUNNING, "N", "workers in all (default: one for each core or GPU)")] = None
    memory: Annotated[Bytes | None, Help(RUNNING, "SIZE", "buffers and mapped pages, for each process")] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], Help(RUNNING, "auto|cpu|cuda", "where tensors are cut")] = "auto"
    ray: Annotated[str | None, Help(RUNNING, "ADDRESS|auto|local|off", "default: only inside a Ray job")] = None
    ray_resources: Annotated[dict[str, Positive] | None, Help(RUNNING, "JSON", "what each Ray worker needs")] = None
    task_timeout: Annotated[Positive, Help(RUNNING, "SECONDS", "replace a Ray worker that is silent so long (120)")] = (
        120.0
    )
    dry_run: Annotated[bool, Help(RUNNING, "", "check the job, DST and the cluster, and write nothing")] = False

    overwrite: Annotated[bool, Help(OUTPUT, "", "replace an earlier output of streamconv")] = False
    keep_versions: Annotated[Count | None, Help(OUTPUT, "N", "publish versions under DST, with DST/latest")] = None
    keep_every: Annotated[Count | None, Help(OUTPUT, "N", "never prune an iteration that is a multiple of N")] = None
    promote: Annotated[bool, Help(OUTPUT, "", "let DST/latest move to an earlier iteration")] = False
    verify: Annotated[bool, Help(OUTPUT, "", "check every byte again before publishing")] = False
    check_finite: Annotated[bool, Help(OUTPUT, "", "fail if a weight is NaN or infinite")] = False
    metrics_file: Annotated[str | None, Help(OUTPUT, "FILE", "write Prometheus metrics there")] = None

    @property
    def content(self) -> dict[str, Any]:
        """The options that were given and that shape the output's bytes."""
        named = f"<{self.family.model_type}>" if isinstance(self.family, FamilyObject) else self.family
        given = msgspec.to_builtins(msgspec.structs.replace(self, family=named))
        return {name: value for name, value in given.items() if OPTIONS[name].group in (LAYOUT, CONTENT)}

    @staticmethod
    def parse(options: Mapping[str, Any]) -> "Job":
        """Validates options as people type them, and returns the Job. None means not given."""
        values: dict[str, Any] = {}
        problems = []
        for name, value in options.items():
            if name not in OPTIONS:
                problems.append(f"{name} is not an option. {suggestion(name, OPTIONS)}")
            elif name == "family" and isinstance(value, FamilyObject):
                values[name] = value
            elif value is not None:
                try:
                    values[name] = msgspec.convert(_normalise(name, value), _TYPES[name], strict=False)
                except (ValueError, TypeError, OverflowError, msgspec.ValidationError):
                    problems.append(f"{flag(name)} cannot be {value!r:.80}. Give {_expected(name)}.")
        if not options.get("source"):
            problems.append("The job has no source. Give `source`.")
        if values.get("memory", SMALLEST_MEMORY) < SMALLEST_MEMORY:
            problems.append("--memory is too small to work in. Give 64MiB or more.")
        if problems:
            raise RefusedError(*problems)
        return Job(**values)


_HINTS = Job.__annotations__
_TYPES = {name: hint.__origin__ for name, hint in _HINTS.items()} | {"family": str}
OPTIONS: dict[str, Help] = {name: hint.__metadata__[-1] for name, hint in _HINTS.items()}


def read_job_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the options in a YAML job file.

    Keys may have hyphens or underscores. Those that start with `x-` only hold anchors.
    """
    import yaml

    try:
        with open(os.path.expanduser(path), "rb") as stream:
            loader = yaml.SafeLoader(stream)
            root = loader.get_single_node()
            if not isinstance(root, yaml.MappingNode):
                raise RefusedError(f"{path} holds no options. Write one `key: value` on each line.")
            typed = [str(key.value).replace("-", "_") for key, _ in root.value]
            document = loader.construct_document(root)
    except OSError as error:
        raise RefusedError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RefusedError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if twice := sorted({key for key in typed if typed.count(key) > 1}):
        raise RefusedError(*(f"{path} sets {key} twice. Keep one." for key in twice))
    return {str(key).replace("-", "_"): value for key, value in document.items() if not str(key).startswith("x-")}


def with_overrides(of_file: Mapping[str, Any], options: Mapping[str, Any]) -> Job:
    """The job of a file's options and of those that override them. Each key of `set` is overridden by itself."""
    job = Job.parse({**of_file, **options})
    if of_file.get("set") and options.get("set"):
        keys = Job.parse({"source": job.source, "set": of_file["set"]}).set | job.set
        return msgspec.structs.replace(job, set=dict(sorted(keys.items())))
    return job


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def suggestion(word: str, known: Mapping[str, object]) -> str:
    import difflib

    close = difflib.get_close_matches(word.lower(), known, 1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."


def _normalise(name: str, value: Any) -> Any:
    kind = OPTIONS[name].value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name == "ray" and value is False:  # YAML reads a bare `off` as False
        return "off"
    if kind == "KEY=VALUE":
        return _assignments(value)
    if not isinstance(value, str):
        return value
    if kind == "SIZE":
        return parse_size(value)
    if kind == "JSON":
        return json.loads(value)
    if kind == "GLOB":
        return [value]
    if name == "to" or ("|" in kind and name != "ray"):
        word = value.strip().lower().removeprefix("torch.")
        return SPELLINGS.get(name, {}).get(word, word)
    return value


def _assignments(given: Any) -> dict[str, Any]:
    """The keys and values of --set, from a mapping or from `KEY=VALUE` texts, as JSON would hold them."""
    if isinstance(given, Mapping):  # YAML reads 1e-5, without a point, as text
        pairs = [(key, float(v) if isinstance(v, str) and re.fullmatch(EXPONENT, v) else v) for key, v in given.items()]
    else:
        texts = [str(text).split("=", 1) for text in ([given] if isinstance(given, str) else given)]
        pairs = [(key.strip(), _typed(value.strip())) for key, value in texts]
    values = dict(pairs)
    if any(not key or not isinstance(key, str) or values[key] != value for key, value in pairs):
        raise ValueError("a key is empty, or has two values")
    return dict(json.loads(json.dumps(values, allow_nan=False, sort_keys=True)))


def _typed(text: str) -> Any:
    """The value that a text stands for: JSON, a constant as Python spells it, or else the text itself."""
    try:
        if re.fullmatch(r"\d+(_\d{3})+", text):
            return int(text)
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        if text.startswith(("{", "[")):
            raise
        return text


def _expected(name: str) -> str:
    kind = OPTIONS[name].value
    described = {
        "": "true or false",
        "N": "a positive whole number",
        "SECONDS": "a positive number of seconds",
        "SIZE": "a size such as 5GB or 512MiB",
        "KEY=VALUE": "KEY=VALUE, once for each key. A list or a mapping is written as JSON",
        "JSON": 'positive amounts, such as {"volume": 1}',
    }
    return described.get(kind, kind.replace("|", " or ") if "|" in kind else "text (in YAML, put it in quotes)")
