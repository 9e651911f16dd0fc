import pytest

import streamconv
from tests.consumers.client import consumer, megatron_core
from tests.models import logits_of, tiny


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@pytest.mark.slow
def test_what_fsdp_trained_and_saved_converts_and_matches(name, tmp_path, out):
    model, source = tiny(name), tmp_path / "dcp"
    trained = consumer("fsdp_save").with_fsdp(model.path, source, model.ids)
    assert model.gap(trained) > 0.1
    result = streamconv.convert(source, out, to="hf", hf_config=model.path)
    assert "app.optim" in result.summary.notes[0]
    assert abs(logits_of(out, model.ids) - trained).max() < 1e-4
    streamconv.convert(source, tmp_path / "m", to="megatron", megatron_impl="local", tp=2, hf_config=model.path)
    assert abs(megatron_core("0.16.1").logits(model.config, tmp_path / "m", model.ids, tp=2)[0] - trained).max() < 1e-3


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
@pytest.mark.slow
def test_boxes_of_dtensor_are_put_together(name, tmp_path, refused):
    model, source = tiny(name), tmp_path / "dcp"
    consumer("fsdp_save").in_boxes(model.path, source)
    assert streamconv.diff(source, model.path, hf_config=model.path).same
    assert "--hf-config" in refused(source, "--to", "megatron")
