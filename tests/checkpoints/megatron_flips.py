"""The models in which test_every_arg.py flips Megatron's options, and the options that need more than that."""

ANY = """--use-cpu-initialization --distributed-backend gloo --no-gradient-accumulation-fusion --no-persist-layer-norm
    --no-masked-softmax-fusion --no-rope-fusion --ckpt-format torch --tokenizer-type NullTokenizer --vocab-size 101
    --seq-length 24 --micro-batch-size 1 --num-layers 2 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 48
    --max-position-embeddings 64"""
GPT = f"{ANY} --norm-epsilon 1e-2"
LLAMA = "--position-embedding-type rope --swiglu --disable-bias-linear --normalization RMSNorm"
DENSE = f"{GPT} {LLAMA} --untie-embeddings-and-output-weights"
YARN = f"{DENSE} --position-embedding-type yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 256"
MOE = f"{DENSE} --num-experts 4 --moe-ffn-hidden-size 24 --qk-layernorm"
LATENT = f"""{ANY} {LLAMA} --norm-epsilon 1e-6 --multi-latent-attention --qk-layernorm --q-lora-rank 12
    --kv-lora-rank 16 --qk-head-dim 6 --qk-pos-emb-head-dim 8 --v-head-dim 10 --rotary-scaling-factor 4
    --original-max-position-embeddings 256 --mscale-all-dim 0.7 --num-experts 8 --moe-ffn-hidden-size 24
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-shared-expert-intermediate-size 24"""
UNFUSED = f"{DENSE} --no-bias-swiglu-fusion"
PREDICTING = f"{LATENT} --mtp-num-layers 1"

# The models to flip an option in. Any other is flipped in MOE or LATENT if it belongs to them, and else in DENSE.
WITH = {
    # Sizes and kinds of layer.
    "add_bias_linear": [DENSE, ANY],
    "encoder_num_layers": [DENSE.replace("--num-layers", "--encoder-num-layers")],
    "kv_channels": [DENSE, LATENT],
    "max_position_embeddings": [DENSE, GPT, LATENT],
    "multi_latent_attention": [LATENT.replace("--multi-latent-attention", "")],
    "num_query_groups": [DENSE, f"{DENSE} --group-query-attention"],
    "window_attn_skip_freq": [f"{DENSE} --window-size 4,0 --add-qkv-bias"],
    "window_size": [DENSE, MOE],
    # The activation.
    "activation_func_clamp_value": [MOE],
    "activation_func_tanh_clamp_scale_linear": [f"{DENSE} --activation-func-tanh-clamp-scale 2"],
    "bias_gelu_fusion": [GPT],
    "glu_linear_offset": [UNFUSED],
    "onnx_safe": [GPT],
    "openai_gelu": [GPT, f"{GPT} --no-bias-gelu-fusion"],
    "quick_geglu": [DENSE.replace("--swiglu", "")],
    "squared_relu": [f"{GPT} --no-bias-gelu-fusion"],
    # The rope.
    "mscale": [YARN, f"{YARN} --mscale-all-dim 0.7", LATENT],
    "mscale_all_dim": [YARN, LATENT],
    "original_max_position_embeddings": [YARN, LATENT],
    "rope_scaling_factor": [DENSE, f"{DENSE} --use-rope-scaling"],
    "rope_type": [LATENT, f"{LATENT} --mscale-all-dim 0"],
    "rotary_base": [DENSE, YARN, LATENT],
    "rotary_scaling_factor": [DENSE, YARN, LATENT],
    "rotary_seq_len_interpolation_factor": [DENSE, YARN, f"{YARN} --rotary-scaling-factor 1", LATENT],
    "use_rope_scaling": [DENSE, YARN, f"{YARN} --rotary-scaling-factor 1", LATENT],
    "use_rotary_position_embeddings": [DENSE.replace("--position-embedding-type rope", "")],
    "yarn_beta_fast": [YARN, LATENT],
    "yarn_beta_slow": [YARN, LATENT],
    "yarn_correction_range_round_to_int": [YARN, LATENT],
    "yarn_original_max_position_embeddings": [YARN, LATENT],
    # Experts.
    "moe_apply_probs_on_input": [f"{MOE} --moe-router-topk 1 --moe-router-pre-softmax"],
    "moe_layer_freq": [MOE, LATENT],
    "moe_mlp_glu_interleave_size": [f"{MOE} --bf16"],
    "moe_pad_expert_input_to_capacity": [f"{MOE} --moe-expert-capacity-factor 2"],  # which drops no token
    "moe_router_enable_expert_bias": [LATENT],
    "moe_router_group_topk": [f"{LATENT} --moe-router-num-groups 2 --moe-router-group-topk 2"],
    "moe_router_num_groups": [f"{LATENT} --moe-router-num-groups 2 --moe-router-group-topk 1"],
    "moe_router_pre_softmax": [MOE, LATENT],
    "moe_router_score_function": [LATENT],
    "moe_router_topk": [f"{MOE} --moe-router-pre-softmax", LATENT],
    "moe_router_topk_scaling_factor": [MOE, LATENT],
    "moe_shared_expert_gate": [
        f"{DENSE} --num-experts 4 --add-qkv-bias --moe-shared-expert-intermediate-size 24",
    ],
    "moe_shared_expert_intermediate_size": [LATENT],
    "moe_shared_expert_overlap": [LATENT],
    "use_grouped_gemm_for_shared_expert": [LATENT],
    # Prediction layers.
    "freeze_base_model_for_mtp": [PREDICTING],
    "mtp_hsm": [f"{LATENT} --mtp-num-layers 2"],
    "mtp_kl_loss_weight": [PREDICTING],
    "mtp_normalize_loss_by_main_tokens": [f"{PREDICTING} --calculate-per-token-loss"],
    "mtp_num_layers": [DENSE, LATENT],
    "mtp_use_repeated_layer": [f"{LATENT} --mtp-num-layers 2"],
    # Precision and memory.
    "fp16_lm_cross_entropy": [f"{DENSE} --fp16"],
    "fp32_residual_connection": [f"{DENSE} --bf16"],
}
# An option's other values, where they are not its other choices, nor twice or half its number.
FLIPS = {
    "config_logger_dir": ["{folder}/configs"],
    "cp_comm_type": ["a2a"],
    "cpu_offloading_num_layers": [1],
    "csa_compress_ratios": ["[4,4]"],
    "cuda_graph_modules": ["attn"],
    "fp4_quantizer_factory": ["package.factory"],
    "fp8_quantizer_factory": ["package.factory"],
    "gtp_remat_opt_in_modules": ["moe_latent_proj"],
    "heterogeneous_layers_config_encoded_json": ["{}"],
    "heterogeneous_layers_config_path": ["{folder}/layers.json"],
    "hierarchical_context_parallel_sizes": [1],
    "hybrid_layer_pattern": ["*-"],
    "linear_attention_freq": [2],
    "moe_layer_freq": [2, "[0,1]"],
    "moe_megakernel_backend": ["mok"],
    "moe_megakernel_backend_config": ["{}"],
    "moe_router_group_topk": [1],
    "moe_router_score_function": ["sqrtsoftplus"],  # MOE has softmax, which takes no bias
    "moe_router_topk": [4, 1],
    "moe_shared_expert_intermediate_size": [48, 20],
    "mtp_hybrid_override_pattern": ["*-"],
    "no_rope_freq": [2, "[1,0]"],
    "offload_modules": ["core_attn"],
    "onnx_safe": [1],
    "pad_packed_seq_alignment": [8],
    "padded_vocab_size": [256],
    "pipeline_model_parallel_layout": ["EttL"],
    "recompute_granularity": ["selective", "full --recompute-method uniform --recompute-num-layers 1"],
    "recompute_modules": ["mlp"],
    "rotary_scaling_factor": [2, 1, 0.5],
    "rotary_seq_len_interpolation_factor": [2, 1],
    "spec": ["tests.consumers.megatron_cpu.options usual_layers"],
    "te_precision_config_file": ["{folder}/precision.yaml"],
    "tp_comm_overlap_cfg": ["{folder}/overlap.yaml"],
    "window_attn_skip_freq": [2, "[0,1]"],
    "window_size": ["4,0", "4,2"],
    "yaml_cfg": ["{folder}/model.yaml"],
}
# Megatron drops tokens or adds noise even outside training. An export is of the model without that, and says so.
NOISY = ("moe_expert_capacity_factor", "moe_input_jitter_eps")

# Options, or choices of one, that fail with Megatron's own layers and with the stand-in for Transformer Engine alike.
WHY_NOT_RUNNABLE = {
    "It needs more ranks than one.": """
        context_parallel_size defer_embedding_wgrad_compute delay_wgrad_compute distribute_saved_activations
        ep_overlap_early_attn_memory_release expert_model_parallel_size expert_tensor_parallel_size
        overlap_moe_expert_parallel_comm overlap_p2p_comm_warmup_flush pipeline_model_parallel_size
        tensor_model_parallel_size tensor_parallel_num_sequence_shards tensor_parallel_num_weight_shards tp_comm_overlap
    """,
    "It needs a GPU, or kernels that have no stand-in.": """
        apply_rope_fusion batch_invariant_mode batch_invariant_peer_tp_size cache_mla_latents cpu_offloading_num_layers
        cuda_graph_impl=local cuda_graph_thd_max_packed_sequences enable_cuda_graph fine_grained_activation_offloading
        fine_grained_offloading_buffer_size_gib fp32_residual_connection gradient_accumulation_fusion
        inference_cuda_graph_scope=block inference_cuda_graph_scope=layer log_max_attention_logit logit_dtype=bf16
        moe_ep_invariant_combine moe_megakernel_backend moe_permute_fusion moe_router_fusion moe_single_grouped_bias
        moe_single_grouped_weight overlap_dispatch_backward_with_experts_wgrad qk_clip use_megatron_fsdp
        use_te_activation_func
    """,
    "It needs FP8 or FP4 kernels.": """
        cross_entropy_mxfp8_grad fp4 fp4_param_gather fp8_output_proj fp8_param_gather moe_router_padding_for_fp8
        moe_router_padding_for_quantization te_precision_config_file
    """,
    "It needs the flex dispatcher, which needs several GPUs.": """
        moe_combine_bwd_dtype moe_dispatch_fwd_dtype moe_enable_deepep moe_expert_rank_capacity_factor
        moe_flex_dispatcher_backend=ncclep moe_paged_stash moe_token_dispatcher_type=flex
        moe_virtual_expert_load_balance
    """,
    "It needs the layers for inference, which run on a GPU only.": """
        inference_disable_triton_nvls_kernels inference_fuse_tp_communication inference_moe_nvfp4_recipe
        moe_training_matches_inference transformer_impl=inference_optimized
    """,
    "Megatron rejects it without packed sequences, which the forward pass here does not have.": """
        dynamic_context_parallel pad_packed_seq_alignment sequence_packing_scheduler
    """,
    "It needs positions in three dimensions.": "position_embedding_type=mrope",
    "Megatron's GPT builder rejects it alone. It is for another model, or for layers of another spec.": """
        enable_mhc_connections experimental_attention_variant moe_num_hash_layers
        mtp_hybrid_override_pattern rmsnorm_impl wide_residual_num_streams
    """,
    "It needs a description of another model, in JSON or YAML.": """
        heterogeneous_layers_config_encoded_json heterogeneous_layers_config_path yaml_cfg
    """,
    "Megatron rejects it without a switch that streamconv refuses.": """
        dsa_fwd_use_dense_attn dsa_indexer_mode dsa_indexer_weights_proj_output_dtype dsa_reset_indexer_on_load
        gdn_gated_output_norm_fusion gdn_pre_gated_delta_rule_fusion linear_cp_mode mhc_fused_backend
        mhc_recompute_attn_cuda_graph_split moe_shortcut_parallel moe_shortcut_post_norm moe_use_norm_before_up_proj
        residual_stream_recompute_num_layers use_fused_mhc use_grouped_gemm_for_shared_expert
        wide_residual_learned_retention wide_residual_retention_init wide_residual_retention_max_forget
        wide_residual_streamwise_sigmoid_init_scale
    """,
    "Megatron 0.21 fails with an error of its own while it builds the model.": """
        attention_backend=local config_logger_dir init_method_xavier_uniform
    """,
}
NOT_RUNNABLE = {name for names in WHY_NOT_RUNNABLE.values() for name in names.split()}
