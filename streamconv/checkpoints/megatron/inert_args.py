"""Megatron-LM's args, and the keys of its run config, that cannot change a model's logits beyond rounding.

They are those of every release. A block may have more in INERT_ARGS, and takes the keys that it maps out of this list.
"""


def _names(*groups: str) -> list[str]:
    return " ".join(groups).split()


_KEYS = _names(
    # Parallel sizes and the split into stages. They place the tensors, and the layout reads those that matter.
    """
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split attention_cp_layout batch_parallel_size
    context_parallel_size cp_comm_type cp_partition_mode data_parallel_size decoder_first_pipeline_num_layers
    decoder_last_pipeline_num_layers dynamic_context_parallel encoder_pipeline_model_parallel_size
    encoder_tensor_model_parallel_size expert_gtp_weight_remat_size expert_model_parallel_size
    expert_tensor_parallel_num_weight_shards expert_tensor_parallel_size first_pipeline_num_layers
    gtp_remat_num_sequence_shards gtp_remat_opt_in_modules gtp_weight_remat_size hierarchical_context_parallel_sizes
    hybrid_context_parallel last_pipeline_num_layers local_rank max_seqlen_per_dp_cp_rank
    microbatch_group_size_per_vp_stage min_dynamic_context_parallel_size model_parallel_size moe_extended_tp
    mtp_standalone num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
    num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank parallel_output
    pipeline_model_parallel_layout pipeline_model_parallel_size pipeline_model_parallel_split_rank rank
    scatter_embedding_sequence_parallel sequence_parallel standalone_embedding_stage tensor_model_parallel_size
    tensor_parallel_num_sequence_shards tensor_parallel_num_weight_shards transformer_pipeline_model_parallel_size
    use_tp_pp_dp_mapping virtual_pipeline_model_parallel_size world_size
    """,
    # Which modules hold the weights. That shows in the tensors' names and shapes, which are all accounted for.
    """
    add_position_embedding allow_transformer_engine dense_grouped_gemm deprecated_use_mcore_models
    hetereogenous_dist_checkpoint make_vocab_size_divisible_by mla_down_proj_fusion model_type moe_grouped_gemm
    moe_single_grouped_bias moe_single_grouped_weight moe_use_grouped_tensor moe_use_legacy_grouped_gemm pad_vocab_size
    padded_vocab_size should_pad_vocab transformer_impl use_grouped_gemm_for_dense_mlp
    use_grouped_gemm_for_shared_expert use_inference_optimized_layers use_legacy_models use_mcore_models vocab_extra_ids
    """,
    # The structure of run_config.yaml. Its reader judges the class.
    "_target_ extra_checkpoint_metadata transformer",
    # How ranks communicate, and what overlaps with it.
    """
    align_grad_reduce align_param_gather batch_p2p_comm batch_p2p_sync create_all_gather_group
    create_separate_param_all_gather_groups data_parallel_sharding_strategy DDP_impl deallocate_pipeline_outputs
    defer_embedding_wgrad_compute delay_grad_reduce delay_param_gather delay_wgrad_compute
    disable_symmetric_registration distributed_backend distributed_timeout_minutes
    distributed_timeout_seconds_after_init enable_full_sharding_in_hsdp enable_gloo_process_groups
    ep_overlap_early_attn_memory_release expert_data_parallel_sharding_strategy
    expert_num_distributed_optimizer_instances expert_outer_dp_sharding_strategy external_gpu_device_mapping
    fake_process_group finalize_model_grads_func grad_scale_func grad_sync_func gradient_reduce_div_fusion
    gtp_expert_remat_nccl_ub gtp_remat_nccl_ub gtp_remat_reduce_scatter_with_fp32_accumulation
    hfsdp_param_gather_overlap high_priority_a2a_comm_stream high_priority_stream_groups initialize_socket_comms
    layer_wise_param_layout lazy_mpu_init moe_grad_scale_func mtp_grad_scale_func nccl_all_reduce_for_prefill
    nccl_communicator_config_path nccl_ub no_sync_func num_distributed_optimizer_instances outer_dp_sharding_strategy
    param_sync_func pipeline_model_parallel_comm_backend scatter_gather_tensors_in_pipeline sharp_enabled_group
    suggested_communication_unit_size symmetric_ar_type timers torch_fsdp2_reshard_after_forward
    use_contiguous_buffers_in_ddp use_contiguous_buffers_in_local_ddp use_custom_fsdp use_distributed_optimizer
    use_gloo_process_groups use_layer_wise_distributed_optimizer use_layer_wise_param_layout use_megatron_fsdp
    use_ring_exchange_p2p use_sharp use_torch_fsdp2 variable_seq_lengths wgrad_deferral_limit
    """,
    # Precision, and the simulation of a lower one. They only round. Scaling by the layer's number is undone in the
    # softmax.
    """
    activation_func_fp8_input_store apply_query_key_layer_scaling attention_softmax_in_fp32 autocast_dtype bf16
    disable_bf16_reduced_precision_matmul disable_parameter_transpose_cache embedding_weights_in_fp32 enable_autocast
    first_last_layers_bf16 fp16 fp32_allreduce fp32_residual_connection fp4 fp8 keep_fp8_transpose_cache
    keep_fp8_transpose_cache_when_using_custom_fsdp keep_mtp_in_bf16 kitchen_attention_backend kitchen_config_file
    kitchen_recipe_number logit_dtype mla_proj_use_quantization moe_combine_bwd_dtype moe_dispatch_fwd_dtype
    moe_router_dtype num_layers_at_end_in_bf16 num_layers_at_start_in_bf16 params_dtype pipeline_dtype quant_recipe
    reuse_grad_buf_for_mxfp8_param_ag te_precision_config_file tp_only_amax_red use_kitchen use_kitchen_attention
    """,
    # Kernels that compute the same thing.
    """
    apply_rope_fusion attention_backend batch_invariant_backend batch_invariant_collective batch_invariant_mode
    batch_invariant_peer_tp_size bias_dropout_fusion bias_swiglu_fusion deterministic_mode disable_jit_fuser
    enable_cuda_graph enable_experimental external_cuda_graph fallback_to_eager_attn flash_attention_version
    fused_residual_rmsnorm fused_single_qkv_rope gradient_accumulation_fusion masked_softmax_fusion
    memory_efficient_layer_norm mlp_chunks_for_prefill mlp_chunks_for_training no_persist_layer_norm persist_layer_norm
    rmsnorm_impl scaled_masked_softmax_fusion scaled_upper_triang_masked_softmax_fusion use_flash_attn
    use_fused_mla_kv_rope_quant use_fused_mla_q_uproj use_fused_weighted_squared_relu use_te_activation_func
    use_transformer_engine_op_fuser
    """,
    # How tokens reach their experts, and with which kernels.
    """
    moe_deepep_num_sms moe_enable_deepep moe_ep_invariant_combine moe_flex_dispatcher_backend
    moe_flex_dispatcher_num_sms moe_hybridep_num_blocks_permute moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms
    moe_hybridep_num_sms_preprocessing moe_hybridep_pad_uneven_dispatch_inputs moe_hybridep_routing_map_mode
    moe_megakernel_backend moe_megakernel_backend_config moe_ncclep_static_shape moe_ncclep_zero_copy
    moe_pad_experts_for_cuda_graph_inference moe_permute_fusion moe_permute_fusion_into_hybridep
    moe_router_aux_loss_fusion moe_router_fusion moe_router_padding_for_fp8 moe_router_padding_for_quantization
    moe_shared_expert_overlap moe_token_dispatcher_type moe_training_matches_inference moe_virtual_expert_load_balance
    """,
    # What is recomputed or moved off the GPU to save memory.
    """
    _cpu_offloading_context activation_offload_fraction activations_checkpoint_method activations_checkpoint_num_layers
    checkpoint_activations checkpoint_num_layers clone_scatter_output_in_embedding cpu_offloading
    delay_offload_until_cuda_graph delta_offload_bytes_across_pp_ranks distribute_checkpointed_activations
    distribute_saved_activations empty_unused_memory_level fine_grained_activation_offloading
    fine_grained_offloading_buffer_size_gib fine_grained_offloading_max_inflight_offloads manual_gc manual_gc_eval
    manual_gc_interval min_offloaded_tensor_size moe_layer_recompute moe_paged_stash
    moe_paged_stash_buffer_size_factor_cpu moe_paged_stash_buffer_size_factor_cuda moe_paged_stash_page_size
    num_microbatches_with_partial_activation_checkpoints offload_modules residual_stream_recompute_num_layers
    """,
    # The first weights, which the saved ones replace, and random numbers.
    """
    data_parallel_random_init embedding_init_method embedding_init_method_std init_method init_method_std
    init_method_xavier_uniform init_model_with_meta_device moe_upcycling_granularity moe_use_upcycling
    output_layer_init_method perform_initialization seed te_rng_tracker use_cpu_initialization use_te_rng_tracker
    """,
    # The loss, that of the prediction layers too. It is computed from the logits.
    """
    calculate_per_token_loss cross_entropy_fusion_impl cross_entropy_loss_fusion cross_entropy_mxfp8_grad eod_mask_loss
    fp16_lm_cross_entropy mtp_ce_loss_weight mtp_detach_heads mtp_hsm mtp_kd_logit_temperature mtp_kd_loss_scale
    mtp_kl_loss_weight mtp_loss_early_backward mtp_loss_scaling_factor mtp_normalize_loss_by_main_tokens sft
    sft_loss_log_mode
    """,
    # The optimizer and its schedule. QK clipping rescales the weights after a step.
    """
    accumulate_allreduce_grads_in_fp32 apply_wd_to_qk_layernorm clip_grad decoupled_lr decoupled_min_lr
    dump_param_to_param_group_map dynamic_loss_scale embedding_min_norm end_weight_decay exp_avg_dtype exp_avg_sq_dtype
    freeze_all_layers freeze_base_for_mtp freeze_base_model_for_mtp grad_reduce_in_bf16 hysteresis initial_loss_scale
    lion_beta1 lion_beta2 loss_scale loss_scale_window lr main_grads_dtype main_params_dtype max_steps min_loss_scale
    min_lr min_scale no_weight_decay_cond_type offload_optimizer_states optimizer optimizer_cpu_offload
    optimizer_cuda_graph optimizer_offload_fraction override_lr_scheduler override_opt_param_scheduler pin_cpu_grads
    pin_cpu_params qk_clip qk_clip_alpha qk_clip_threshold rmsnorm_weight_decay_mult sgd_momentum
    skip_sync_grad_norm_across_mp start_weight_decay step_lr_rescale_schedule step_lr_rescale_warmup_samples
    use_checkpoint_lr_scheduler use_checkpoint_opt_param_scheduler use_precision_aware_optimizer
    use_torch_optimizer_for_cpu_offload warmup weight_decay weight_decay_incr_style
    """,
    # Batches, the length of the run, and how far it has come.
    """
    _is_global_batch_size_explicitly_specified batch_size consumed_train_bins consumed_train_samples
    consumed_valid_samples curr_iteration decrease_batch_size_if_needed do_test do_train do_valid full_validation
    global_batch_size iteration iterations_to_skip micro_batch_size multiple_validation_sets
    num_floating_point_operations_so_far rampup_batch_size skip_train skipped_train_samples start_eval_at_iter
    step_batch_size_schedule to_test train_full_dataset train_iters train_samples train_sync_interval
    validation_set_names
    """,
    # The data, and how it is cut into samples.
    """
    allow_ambiguous_pad_tokens create_attention_mask_in_dataloader data_args_path data_cache_path data_impl data_path
    data_sharding decoder_seq_length disable_msc_deprecated enable_msc encoder_seq_length finetune_data_files
    finetune_data_split finetune_hf_dataset mask_prob max_seq_length_per_sample mid_level_dataset_surplus mmap_bin_files
    mmap_warmup mock_data num_dataset_builder_threads num_workers object_storage_cache_path pad_packed_seq_alignment
    per_dataset_sequences_path per_split_data_args_path persistent_workers phase_transition_iterations pin_memory
    renormalize_blend_weights reset_attention_mask reset_position_ids s3_cache_path sample_rate seq_length
    sequence_packing_scheduler sft_mock_dataset_config_json short_seq_prob split test_data_path train_data_path
    use_varlen_dataset valid_data_path varlen_mock_dataset_config_json varlen_sbhd_validation
    """,
    # The tokenizer, which comes before the model.
    """
    chat_template legacy_tokenizer merge_file metadata_path null_tokenizer_eod_id null_tokenizer_pad_id
    sft_tokenizer_prompt_format special_tokens trust_remote_code use_gigatoken vocab_file
    """,
    # Saving and loading.
    """
    auto_detect_ckpt_format distrib_optim_fully_reshardable_mem_efficient finetune load load_main_params_from_ckpt
    load_optim load_rng most_recent_k no_load_optim no_load_rng no_save_optim no_save_rng override_ckpt_iteration
    pretrained_checkpoint replication replication_factor replication_jump save stream_ckpt_dequant
    strict_fsdp_dtensor_load use_checkpoint_args use_dist_ckpt use_dist_ckpt_deprecated use_mp_args_from_checkpoint_args
    use_persistent_ckpt_worker use_tokenizer_model_from_checkpoint_args verify_integrity
    """,
    # Logging, profiling, checks and restarts.
    """
    adlr_autoresume adlr_autoresume_interval app_tag_run_name app_tag_run_version barrier_with_L1_time calc_ft_timeouts
    config_logger_dir disable_straggler_on_startup enable_ft_package enable_one_logger error_injection_rate
    error_injection_type filter_warnings ft_num_warmup_iters gpu_sniff_test_interval logging_level memory_keys
    memory_snapshot_path modules_to_filter nvtx_ranges profile record_memory_history record_shapes rerun_mode
    result_rejected_tracker_filename run_workload_inspector_server runtime_time_unit set_level_for_all_loggers
    spiky_loss_factor tensor_metrics test_mode throughput_window_size timing_log_level timing_log_option
    use_nsys_profiler use_pytorch_profiler
    """,
    # Generation, for a server or for reinforcement learning.
    """
    cache_mla_latents coordinator_host decode_only_cuda_graphs disable_chunked_prefill disagg_kv_transport_backend
    enable_chunked_prefill flash_decode host kv_cache_management_mode max_tokens_to_oom num_speculative_tokens
    offset_sampling_seed_by_dp_rank perform_rl_step refit_execution_batch_bytes refit_method static_kv_memory_pointers
    use_legacy_static_engine
    """,
    # ModelOpt's quantisation, distillation and draft heads. What they add to a model has tensors of its own.
    """
    ammo_convert_te_to_local_spec ammo_load_classic_megatron_to_mcore ammo_quant_cfg export_default_te_spec
    export_draft_vocab_size export_eagle_algorithm export_force_local_attention export_freeze_mtp export_kd_cfg
    export_kd_finalize export_kd_teacher_ckpt_format export_kd_teacher_load export_kd_teacher_model_config
    export_kv_cache_quant export_legacy_megatron export_model_type export_num_eagle_layers export_num_medusa_heads
    export_num_mtp export_offline_model export_quant_cfg export_real_quant_cfg export_te_mcore_model
    load_model_opt_format modelopt_enabled qad_train_target restore_modelopt_state teacher_model_config
    use_arbitrary_attention_mask
    """,
    # Read only by BERT, T5 and the retrievers that are built on BERT. Their tensors are no GPT's.
    """
    bert_binary_head bert_embedder_type bert_load biencoder_projection_dim biencoder_shared_query_context_model
    block_data_path embedding_path evidence_data_path faiss_use_gpu ict_head_size ict_load indexer_batch_size
    indexer_log_interval output_bert_embeddings query_in_block_prob relative_attention_max_distance
    relative_attention_num_buckets report_topk_accuracies retriever_report_topk_accuracies retriever_score_scaling
    retriever_seq_length titles_data_path use_one_sent_docs
    """,
    # Read only with vision_pretraining, or by the vision models' scripts.
    """
    classes_fraction data_per_class_fraction dino_bottleneck_size dino_freeze_last_layer dino_head_hidden_size
    dino_local_crops_number dino_local_img_size dino_norm_last_layer dino_teacher_temp dino_warmup_teacher_temp
    dino_warmup_teacher_temp_epochs head_lr_mult img_dim img_h img_w iter_per_epoch mask_factor mask_type num_channels
    num_classes patch_dim swin_backbone_type vision_backbone_type vision_pretraining_type
    """,
    # Read only with retro_add_retriever.
    """
    retro_attention_gate retro_bert_tokenizer_type retro_bert_vocab_file retro_block_size retro_chunk_length
    retro_cyclic_train_iters retro_encoder_attention_dropout retro_encoder_hidden_dropout retro_encoder_layers
    retro_neighbor_dirs retro_num_neighbors retro_num_retrieved_chunks retro_project_dir retro_return_doc_ids
    retro_split_preprocessing retro_verify_neighbor_count retro_workdir
    """,
    # The kernels of Mamba layers, and the args of state-space layers that only another spec builds.
    """
    disable_mamba_mem_eff_path gdp_cutedsl_kernel gdp_g_clamp_value gdp_num_chunk_states_to_recompute
    gdp_num_householder mamba_inference_conv_states_dtype mamba_inference_ssm_states_dtype mamba_kernel_backend
    mamba_replay_buffer_len mamba_replay_ssm mamba_training_ssm_states_dtype use_mamba_mem_eff_path
    """,
    # Kernels, precision and losses of linear and sparse attention, and the args of variants that are refused.
    """
    dsa_indexer_k_norm_fp32
    dsa_indexer_kpool_always_select_tail dsa_indexer_kpool_use_quantization
    dsa_indexer_qk_proj_use_quantization dsa_indexer_rotate_activation dsa_indexer_use_sparse_loss
    dsa_indexer_weights_proj_output_dtype dsa_indexer_weights_proj_use_quantization dsa_kernel_backend
    dsa_reset_indexer_on_load experimental_attention_variant_loss_scale_func gdn_conv_pad_alignment
    gdn_gated_output_norm_fusion gdn_kernel_backend gdn_pre_gated_delta_rule_fusion linear_cp_layout linear_cp_mode
    """,
    # Read only with use_mup.
    "mup_attn_scale_power mup_base_head_dim mup_base_hidden_size mup_embedding_mult mup_output_mult mup_width_mult",
    # Kernels, precision and first weights of hyper-connections. Only enable_hyper_connections reads the last.
    """
    mhc_fused_backend mhc_init_gating_factor mhc_keep_mappings_in_fp32 mhc_recompute_attn_cuda_graph_split
    mhc_recompute_layer_num use_fused_mhc num_residual_streams
    """,
    # Read only with wide_residual_num_streams.
    """
    wide_residual_learned_retention wide_residual_retention_init wide_residual_retention_max_forget
    wide_residual_streamwise_sigmoid_init_scale
    """,
    # Read only with moe_shortcut_connection.
    """
    moe_shortcut_disable_mtp moe_shortcut_parallel moe_shortcut_post_norm
    """,
    # Read only where moe_router_load_balancing_type is quantile_balancing.
    "moe_router_qb_num_bins moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope",
)
_PREFIXES = _names(
    # Communication, precision, kernels and memory.
    """
    async_ ddp_ fsdp_ megatron_fsdp_ overlap_ tp_comm_ fp4_ fp8_ cuda_graph_ triton_autotune_ cpu_offloading_ recompute_
    """,
    # The optimizer, the data and the tokenizer.
    "adam_ muon_ lr_ dataloader_ fim_ eval_ tiktoken_ tokenizer_",
    # Saving and loading, a teacher's logits too.
    "ckpt_ dist_ckpt_ non_persistent_ save_ logits_load_ logits_save_",
    # Logging, profiling, checks and restarts.
    """
    log_ tensorboard_ wandb_ one_logger_ otel_ moe_routing_trace_ profile_ pytorch_profiler_ straggler_ flight_recorder_
    check_ exit_ inprocess_ fault_injector_
    """,
    # Generation and reinforcement learning.
    "inference_ rl_ grpo_ langrl_",
    # Whole configs, of which Megatron-Bridge reads only the keys that a tower's block has.
    "text_config. vision_projector_config.",
)
INERT, INERT_PREFIXES = frozenset(_KEYS), tuple(_PREFIXES)
# These do change the model. Megatron, `saved_args` or `run_config` copies each to another key, which is the one read.
COPIED = frozenset(
    _names(
        "activation_func bias_activation_fusion encoder_num_layers gated_linear_unit layernorm_zero_centered_gamma",
        "moe_router_topk_limited_devices orig_vocab_size share_embeddings_and_output_weights",
    )
)
