"""What transformers keeps in fp32 when it loads a model in 16 bits.

Each entry has some model types, and texts that occur in the names of those tensors. Where transformers renames a
tensor as it loads it, the stored name is there too.
"""

from collections.abc import Iterator
from typing import Any

from streamconv.tensors import DType

# A router's bias is added to scores that differ in the third digit, whatever the model is called.
OF_ANY_MODEL = ("e_score_correction_bias", "expert_bias")
IN_ANY_16_BITS = {
    "axk1 axk2 beam deepseek_ocr2_text deepseek_v2 deepseek_v3 deepseek_v32 dots1 dots3_note dots3_note_text "
    "dots3_note_vision_encoder ernie4_5_moe ernie4_5_vl_moe ernie4_5_vl_moe_text ernie4_5_vl_moe_vision exaone_moe "
    "glm4_moe glm4_moe_lite glm4v_moe glm4v_moe_text glm4v_moe_vision glm_moe_dsa hy_v3 kimi_k2 mimo_v2_flash "
    "minicpm5_moe nemotron_h solar_open unlimited_ocr_text": "gate.weight mlp.gate_weight mlp.router_bias",
    "apertus1p5": "audio_tokenizer vision_tokenizer",
    "bailing_hybrid": "A_log conv1d dt_bias gate.weight",
    "cohere_asr_v2": "alignment_head aux_ctc",
    "deepseek_v4": "attn_hc ffn_hc hc_head norm position_bias sinks hc_attn hc_ffn attn_sink .ape gate.bias",
    "ergo": "residual_gate embed_tokens mlp.gate.linear.weight norm tok_embeddings residual.scale gate_kernel "
    "router_bias",
    "esmfold2": "boundaries distogram_head fourier norm.bias norm.weight norm_mix norm_single norm_start",
    "flint": "gate.weight sinks softmax_offset",
    "glm5_next glm5_next_text glm5_next_vision": "A_log conv1d dt_bias gate.weight attn_hc.base attn_hc.scale "
    "ffn_hc.base ffn_hc.scale hc_attn_base hc_attn_scale hc_ffn_base hc_ffn_scale",
    "gradium_phonon_tts pocket_tts": "freqs latent_mean latent_std emb_mean emb_std",
    "granite_speech5_ctc granite_speech5_encoder": "conv.norm",
    "hy_v4 hy_v4_vl": "lm_head",
    "hy_v4 hy_v4_vl hy_v4_vl_text hy_v4_vl_vision": "base fn gate.weight k_norm scale sinks weights_proj "
    "learnable_sink_param",
    "inkling2 inkling2_loop inkling2_loop_text inkling2_text inkling2_vision": "attention_input final_input mlp_input "
    "mlp.gate.weight post_attention_convolution post_mlp_convolution sconv.conv1d mlp.gate.bias _sconv. attn_res.",
    "inkling2_loop inkling2_loop_text": "forget_gate_proj message_gate_proj message_input gain_weight forget_weight "
    "middle_cycle_cross_pass",
    "inkling_audio inkling_mm_model inkling_text inkling_vision": "_sconv gate.global_scale mlp.gate.bias",
    "kimi_linear": "dt_bias gate.weight",
    "kyutai_speech_to_text": "codec_model",
    "mistral_large4 mistral_large4_text": "mlp.gate.weight rotary_emb lerope.alpha",
    "muse_spark muse_spark_audio muse_spark_text muse_spark_vision": "mlp.gate.weight post_attention_residual_gate "
    "post_feedforward_residual_gate",
    "nemo_speechlm": "audio_tower multi_modal_projector perception.",
    "openai_privacy_filter": "sinks",
    "slanext slanext_vision": "structure_attention_cell structure_generator",
    "voxtral": "embed_positions",
}
# These need the range of fp32, which bf16 has.
IN_FP16 = {
    "afmoe gpt_oss": "norm",
    "axk2 deepseek_v32 glm_moe_dsa mistral_large4 mistral_large4_text": "indexer.weights_proj",
    "blip-2": "qformer",
    "blip-2 instructblip instructblipvideo": "query_tokens",
    "deepseek_v4": "compressor.gate_proj compressor.kv_proj indexer.gate_proj indexer.kv_proj weights_proj "
    "compressor.wgate compressor.wkv",
    "inkling2_loop inkling2_loop_text": "message_gate.down_proj",
    "longcat_flash": "classifier.weight",
    "mt5 pop2piano t5 udop umt5": "wo",
    "rwkv": "time_decay time_first",
}


def kept_in_fp32(config: dict[str, Any] | None, dtype: DType) -> set[str]:
    """The texts that mark the tensors of this model that a cast to `dtype` must leave alone."""
    if dtype is DType.F32:
        return set()
    types, texts = set(_model_types(config or {})), set(OF_ANY_MODEL)
    for table in (IN_ANY_16_BITS, IN_FP16) if dtype is DType.F16 else (IN_ANY_16_BITS,):
        for models, names in table.items():
            if types.intersection(models.split()):
                texts.update(names.split())
    return texts


def _model_types(config: dict[str, Any]) -> Iterator[str]:
    """The model's type, and those of the models within it."""
    yield str(config.get("model_type"))
    for section in config.values():
        if isinstance(section, dict):
            yield from _model_types(section)
