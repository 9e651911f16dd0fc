"""What --dtype leaves as it is."""

import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import streamconv
from streamconv.families.fp32_modules import kept_in_fp32
from streamconv.tensors import DType
from tests.models import DENSE, edit_config, tiny, weights
from tests.runs import with_args

MOE = DENSE | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "n_group": 1}
WITHOUT_A_FAMILY = {
    "glm4_moe": MOE | {"topk_group": 1, "head_dim": 8},
    "gpt_oss": DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "t5": {"vocab_size": 50, "d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 1, "num_heads": 2},
}


def dtypes_of(folder):
    return {tensor.name: tensor.dtype for tensor in streamconv.inspect(folder, tensors=True).tensors}


def classes_that_keep_fp32():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "_keep_in_fp32" in path.read_text():
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            for kind in vars(module).values():
                if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) and kind.config_class:
                    yield kind


@pytest.mark.slow
def test_the_list_has_all_that_the_classes_of_transformers_keep_under_every_name():
    missing, count = set(), 0
    for kind in classes_that_keep_fp32():
        model_type, always = kind.config_class.model_type, set(kind._keep_in_fp32_modules_strict or ())
        for dtype, theirs in (DType.BF16, always), (DType.F16, always | set(kind._keep_in_fp32_modules or ())):
            names = set(theirs)
            for step in get_checkpoint_conversion_mapping(model_type) or ():
                if any(text in target for target in step.target_patterns for text in theirs):
                    names |= {source.replace("\\", "") for source in step.source_patterns}
            ours = kept_in_fp32({"model_type": model_type}, dtype)
            missing |= {(model_type, name) for name in names if not any(text in name for text in ours)}
            count += len(names)
    assert count > 100 and not missing


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("model_type", WITHOUT_A_FAMILY)
def test_a_cast_model_loads_as_transformers_loads_the_original_in_that_dtype(model_type, dtype, tmp_path, out):
    auto = transformers.AutoModelForSeq2SeqLM if model_type == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **WITHOUT_A_FAMILY[model_type]))
    for tensor in model.state_dict().values():
        tensor.copy_(1 + torch.arange(tensor.numel()).reshape(tensor.shape) % 8 / 3000)
    model.save_pretrained(source := tmp_path / "hf")
    streamconv.convert(source, out, to="hf", dtype=dtype)
    expected = auto.from_pretrained(source, dtype=getattr(torch, DType.named(dtype).value)).state_dict()
    found = auto.from_pretrained(out).state_dict()
    assert all(found[name].dtype == tensor.dtype and found[name].equal(tensor) for name, tensor in expected.items())
    assert any(t.dtype == torch.float32 for t in weights(out).values()) == any(
        t.dtype == torch.float32 for t in expected.values()
    )


def test_a_routers_bias_is_kept_under_any_model_type_and_on_export(tmp_path, out):
    edit_config(source := tiny("deepseek").copy(tmp_path / "hf"), model_type="ours")
    streamconv.convert(source, out, to="hf", dtype="bf16")
    assert {name.rpartition(".")[2] for name, kind in dtypes_of(out).items() if kind == "fp32"} == {
        "e_score_correction_bias"
    }
    streamconv.convert(with_args(tmp_path / "run", "deepseek"), back := tmp_path / "back", to="hf", dtype="bf16")
    kept = {re.sub(r".*\d\.", "", name) for name, tensor in weights(back).items() if tensor.dtype == torch.float32}
    assert kept == {"mlp.gate.weight", "mlp.gate.e_score_correction_bias"}


@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-dist"])
@pytest.mark.parametrize("source_format", ["hf", "megatron"])
def test_keep_dtype_takes_hugging_face_names_between_any_formats(source_format, to, tmp_path, out):
    source = tiny("mixtral").path if source_format == "hf" else with_args(tmp_path / "run", "mixtral")
    streamconv.convert(source, out, to=to, dtype="bf16", keep_dtype=["lm_head.weight", "*.experts.*.w2.weight"])
    kept = {name for name, dtype in dtypes_of(out).items() if dtype == "fp32"}
    assert kept == {"head.weight", *(f"layers.{layer}.experts.{n}.down.weight" for layer in range(4) for n in range(4))}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--keep-dtype lm_head.weight", "means nothing without --dtype"),
        ("--dtype bf16 --keep-dtype lm_head", "matches no tensor"),
        ("--dtype bf16 --keep-dtype *.experts.1.*", "Name all or none"),
        ("--dtype bf16 --keep-dtype *.q_proj.weight", "--keep-dtype"),
    ],
)
def test_keep_dtype_that_cannot_hold_is_refused(options, cause, refused):
    assert cause in refused(tiny("mixtral").path, "--to", "megatron", *options.split())
