"""The keys that a config of any family may have, and that no setting holds."""

# They say how a model was saved or is called, and nothing of what it is.
BOOKKEEPING = frozenset(
    """
    transformers_version transformers_weights dtype torch_dtype name_or_path _name_or_path _commit_hash
    _from_model_config _attn_implementation _attn_implementation_autoset attn_implementation _flash_attn_2_enabled
    _experts_implementation use_cache return_dict output_attentions output_hidden_states output_router_logits
    output_past torchscript use_bfloat16 tf_legacy_loss chunk_size_feed_forward gradient_checkpointing
    unsloth_version unsloth_fixed
    """.split()  # noqa: SIM905
)
# They cannot change the logits of a causal model. A bias shows in the tensors, whatever the last two say.
INERT = BOOKKEEPING.union(
    """
    model_type architectures auto_map quantization_config is_decoder is_encoder_decoder tie_encoder_decoder
    cross_attention_hidden_size pretraining_tp initializer_range init_std finetuning_task task_specific_params id2label
    label2id num_labels _num_labels problem_type classifier_dropout tokenizer_class prefix custom_pipelines
    transformers.js_config bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id

    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty top_p typical_p
    repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
    num_return_sequences output_scores return_dict_in_generate forced_bos_token_id forced_eos_token_id
    remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens

    is_llama_config max_sequence_length attention_bias mlp_bias
    """.split()  # noqa: SIM905
)
# transformers 4 may save these for sampling. With another value they may as well be a router's.
OF_SAMPLING = {"top_k": 50, "temperature": 1.0}
# These change the logits, unless they have these values.
ONLY = {"is_causal": True, "pruned_heads": {}}
# Only training uses these.
NOTED = {"resid_pdrop": 0, "embd_pdrop": 0, "hidden_dropout": 0}
