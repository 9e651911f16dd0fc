"""The args that the trainers built on Megatron add to its own, and the keys of Megatron-Bridge's run config.

A name that several trainers have is listed once. A key that only sizes or names tensors is inert, since the tensors
are accounted for by themselves: an adapter or a vision tower is refused there. verl saves no args.
"""

from typing import Any

# Megatron-Bridge 0.1 to 0.8: where the model came from, the choice of kernels, and functions that training installs.
BRIDGE = """
_target_ bias_dropout_add_fusion dense_grouped_gemm experimental_attention_variant_loss_scale_func
extra_checkpoint_metadata finalize_model_grads_func generation_config grad_scale_func grad_sync_func hf_model_id
hf_model_revision hf_model_text_only logit_dtype moe_grad_scale_func mtp_enabled mtp_grad_scale_func no_sync_func
param_sync_func should_pad_vocab timers tp_comm_overlap_cfg use_arbitrary_attention_mask
"""
# slime to August 2026: rollouts, rewards, losses and the sending of weights. DeepGEMM's kernels only round otherwise.
SLIME = """
actor_num_gpus_per_node actor_num_nodes advantage_estimator agent_rollout_buffer_url allgather_cp apply_chat_template
apply_chat_template_kwargs balance_by_flops balance_data buffer_filter_path check_weight_update_equal colocate
compute_advantages_and_returns critic_load critic_lr critic_lr_warmup_iters critic_num_gpus_per_node critic_num_nodes
critic_save critic_train_only custom_advantage_function_path custom_config_path
custom_convert_samples_to_train_data_path custom_delta_pre_push_path custom_delta_pre_read_path
custom_eval_rollout_log_function_path custom_generate_function_path custom_loss_function_path
custom_pg_loss_reducer_function_path custom_reward_post_process_path custom_rm_path custom_rollout_log_function_path
custom_tis_function_path custom_update_weight_post_write_path data_pad_size_multiplier data_source_path
debug_rollout_only debug_train_only disable_grad_buffers_cpu_backup disable_param_buffers_cpu_backup
disable_rollout_trim_samples dump_details dynamic_sampling_filter_path enable_gloo_process_groups enable_mtp_training
enable_weights_backuper entropy_coef eps_clip eps_clip_c eps_clip_high eval_config eval_datasets eval_function_path
eval_input_key eval_label_key eval_max_context_len eval_max_prompt_len eval_max_response_len eval_min_new_tokens
eval_prompt_data eval_reward_key eval_temperature eval_tool_key eval_top_k eval_top_p experimental_offload
fetch_trajectory_retry_times freeze_indexer freeze_params_name_list gamma get_mismatch_metrics group_rm
grpo_std_normalization hf_checkpoint http_proxy input_key keep_old_actor kl_coef kl_loss_coef kl_loss_type label_key
lambd load_debug_rollout_data load_debug_rollout_data_subsample load_forge_rollout_data log_correct_samples
log_multi_turn log_passrate log_probs_chunk_size log_probs_max_tokens_per_gpu log_reward_category loss_mask_type
loss_type mask_offpolicy_in_partial_rollout max_tokens_per_gpu megatron_config_path megatron_deepgemm_forward_layers
megatron_deepgemm_forward_modules megatron_deepgemm_moe_forward_layers megatron_deepgemm_moe_forward_modules
megatron_server_max_length megatron_server_update_timeout_s megatron_server_warmup memory_recorder memory_snapshot_dir
memory_snapshot_num_steps metadata_key min_batch_collection_ratio model_name multimodal_keys n_samples_per_eval_prompt
n_samples_per_prompt no_initialization normalize_advantages num_critic_only_steps num_epoch num_gpus_per_node
num_rollout num_steps_per_rollout offload offload_old_actor offload_ref offload_rollout offload_train offload_train_mode
only_train_params_name_list opsm_delta over_sampling_batch_size over_sampling_filter_input_size
over_sampling_filter_path partial_rollout prefill_num_servers profile_target prometheus_port prompt_data qkv_format
qwen_gdn_backend recompute_loss_function ref_ckpt_step ref_load ref_micro_batch_size ref_update_interval release_train
reset_optimizer_states reward_key rewards_normalization rm_type rm_url save_debug_rollout_data save_debug_train_data
save_hf skip_eval_before_train start_rollout_id tb_experiment_name tb_project_name tis_clip tis_clip_low tool_key
train_backend train_env_vars train_memory_margin_bytes true_on_policy_mode update_rollout_weights_interval
update_weights_interval use_critic use_distributed_post use_dynamic_batch_size use_dynamic_global_batch_size
use_fault_tolerance use_hf_config_for_megatron use_http2 use_kl_loss use_opd use_opsm use_rollout_entropy
use_rollout_logprobs use_rollout_routing_replay use_routing_replay use_slime_router use_stateless_adam use_tensorboard
use_tis use_token_output use_unbiased_kl use_wandb value_clip
"""
# miles to August 2026, a fork of slime. True on-policy mode picks kernels, and LoRA saves its adapters alone.
MILES = """
allow_partial_train_step async_data_buffer_capacity_factor async_max_concurrent_samples async_unused_samples_handler
chat_template_path check_lora_weight_equal check_rematerialize_param_from_master_weight
check_weight_update_allow_quant_error check_weight_update_selector check_weight_update_skip_list compress_ratios
control_server_port custom_agent_function_path custom_async_data_buffer_path custom_megatron_post_save_hook_path
debug_deterministic_collective debug_disable_optimizer debug_exit_after_rollout debug_skip_weight_update
delay_split_train_data_by_dp dsa_attention_backend enable_event_analyzer env_report eval_hf_dir eval_keep_snapshots
eval_max_in_flight eval_num_gpus eval_num_gpus_per_engine eval_overflow_policy eval_uses_snapshots exclude_modules
experts_shared_outer_loras extra_high_precision_layers_hf extra_high_precision_layers_megatron ft_components fully_async
generate_execute_tool_function_path generate_max_turns generate_tool_call_parser generate_tool_specs_path indep_dp
indexer_rope_interleave linear_attention_backend log_level lora_alpha lora_base_cpu_backup lora_dropout lora_rank
lora_sync_from_tensor lora_train_only lora_type low_memory_resume max_seq_len max_weight_staleness mfu_peak_tflops
miles_dsa_topk_backend mini_ft_controller_enable mini_ft_controller_poll_interval mini_ft_controller_resume_delay
mooncake_replica_num mooncake_store_init_kwargs multi_lora object_store_backend observe_training_entropy
offload_rollout_level offload_train_disk_chunk_mb offload_train_disk_dir offload_train_target p2p_transfer_num_workers
p2p_transfer_timeout pause_generation_mode pin_rollout_manager_to_head prometheus_run_name
recompute_logprobs_via_prefill rematerialize_param_from_master_weight save_debug_event_data save_debug_trajectory_data
save_local_weight_checksum save_trigger_sentinel skip_actor_forward_only stream_optimizer_state_moment_dtype
stream_optimizer_state_to_disk target_modules tito_allowed_append_roles tito_model use_indexer_replay
use_miles_dashboard use_miles_router use_mlflow use_prometheus use_rollout_indexer_replay use_sequence_parallel
use_session_server witness_buffer_size
"""
# ms-swift 3.4 to 4.6: data, templates, RLHF, generation, and the details of a LoRA or a task that is pinned below.
SWIFT = """
_config _teacher_use_disable_adapter _val_dataset_exists adapter_load adapters add_non_thinking_prefix add_version
agent_template aligner_lr apply_dsa_kernel_fusion architectures async_generate attn_impl beta bnb_4bit_compute_dtype
bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant bridge_backend cached_dataset cached_val_dataset
calculate_KL callbacks center_rewards_coefficient check_model ckpt_dir columns completion_length_limit_scope
cosine_max_len cosine_max_len_value_correct cosine_max_len_value_wrong cosine_min_len_value_correct
cosine_min_len_value_wrong cp_partition_mode create_checkpoint_symlink custom_dataset_info custom_register_path
data_seed dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory
dataloader_prefetch_factor dataset dataset_num_proc dataset_shuffle ddp_backend ddp_timeout decision_drop_instructions
decision_shuffle_fields decision_state_as_text decision_subsample_options delta desirable_weight device_groups
device_map disable_auto_column_mapping disable_ignore_empty_think download_mode dynamic_sample enable_channel_loss
enable_dft_loss enable_npu_model_patch enable_thinking epsilon epsilon_high eval_steps exist_ok experts_impl
external_plugins extra_vocab_size f_divergence_type fipo_clip_high_only fipo_clip_range fipo_decay_rate
fipo_safety_threshold fp4_format fp8_format freeze_aligner freeze_llm freeze_parameters freeze_parameters_ratio
freeze_parameters_regex freeze_vit generation_batch_size gkd_logits_topk global_world_size gradient_checkpointing_kwargs
greater_is_better group_by_length gym_env hf_model_type hqq_axis hub hub_token ignore_args_error
importance_sampling_level init_strategy initialize_embedding interleave_prob is_binary_loss_scale is_multimodal
is_training iteration kl_in_reward label_smoothing language_model_only lazy_tokenize llm_architectures lmbda load_args
load_data_args load_from_cache_file load_safetensors local_repo_path local_world_size log_completions log_entropy
log_rollout_offpolicy_metrics logging_steps logprobs lora_bias lora_dtype lora_modules manual_gc_steps
max_completion_length max_epochs max_length max_memory max_model_len max_new_tokens max_pixels max_resample_times
max_shard_size max_turns mcore_adapter mcore_model mcore_ref_adapter mcore_ref_model megatron_model_meta merge_lora
metric_for_best_model microbatch_group_size_per_virtual_pipeline_stage mlp_padding_free model model_author model_dir
model_info model_kwargs model_meta model_revision model_suffix model_type modules_to_save move_model_batches mrl_dims
mtp_decoder_input_detach multi_turn_scheduler muon_lr muon_min_lr muon_use_nesterov nccl_comm_warmup new_special_tokens
no_bias_dropout_fusion no_bias_swiglu_fusion no_create_attention_mask_in_dataloader no_data_sharding
no_gradient_accumulation_fusion no_log_learning_rate_to_tensorboard no_masked_softmax_fusion no_rope_fusion norm_bbox
num_beams num_floating_point_operations_so_far num_generations num_generations_eval num_iterations num_labels
num_microbatches num_train_epochs off_policy_sequence_mask_delta offload_bridge offload_model offload_optimizer
offload_teacher_model output_dir overlong_filter packing packing_length packing_num_proc packing_strategy padding_free
padding_side per_device_generation_batch_size preserve_thinking problem_type quant_bits ray_exp_name real_tau
ref_adapter_load ref_adapters ref_model ref_model_mixup_alpha ref_model_sync_steps reference_free remove_unused_columns
repetition_max_penalty repetition_n_grams repetition_penalty report_to response_prefix reward_funcs reward_model
reward_model_plugin reward_weights rlhf_type router_replay_mode rpo_alpha save_missing_weights save_safetensors
save_steps save_strategy save_total_limit scale_rewards seq_kd sequence_parallel_size sft_alpha shuffle_buffer_size
skip_megatron_init sleep_level soft_cache_length soft_max_length split_dataset_ratio steps_per_generation stop_words
stopping_strategy stream streaming strict structured_outputs_regex swift_version sync_ref_model system target_regex
tau_neg tau_pos temperature template template_backend template_meta test_convert_dtype test_convert_precision
thread_count to_hf to_mcore top_entropy_quantile top_k top_logprobs top_p torch_dtype train_dataloader_shuffle
trainable_parameters trainable_parameters_regex truncation_strategy tuner_backend undesirable_weight use_chat_template
use_gym_env use_hf use_ray use_rslora use_swift_lora use_vllm val_dataset val_dataset_shuffle vit_attn_impl
vit_gradient_checkpointing vit_gradient_checkpointing_kwargs vit_lr
"""
# Pai-Megatron-Patch and its converters: data, evaluation, towers, and options that only a pinned model reads, or none.
PAI = """
adaptive_seq_len allow_missing_vision_projection_checkpoint allow_transformer_engine auto_model check_alignment
check_only clip_ckpt_path convert_checkpoint_from_megatron_to_transformers cvcuda_image_processing data_dir
dataloader_save dataloader_seq_length dataset_config debug disable_vision_class_token dryrun enable_parallel_output
epochs eval_dev eval_fp32 expert_interval expert_tensor_parallelism freeze_clip_vision_tower freeze_LM freeze_ViT
generation_length hf_ckpt_path hf_dir huggingface_model_path image_aspect_ratio image_folder image_size image_tag_type
input_len intermediate_size keep_last language_model_type load_dir load_path max_num_tiles max_padding_length mcore2hf
megatron_path mm_projector_type mm_use_im_patch_token mm_use_im_start_end mm_vision_select_layer moe
moe_eval_capacity_factor moe_expert_parallel_size moe_input_feature_slicing moe_loss_coeff moe_min_capacity
moe_train_capacity_factor naive_check no_rotary_embed_copy num_expert_split_size num_fewshot num_frames num_hf_saver
num_mtp_predictor num_shared_experts num_splits online_evaluation_config optimizer_offload_auto_threshold
optimizer_offload_chunk_size optimizer_offload_policy orig_global_batch_size orig_micro_batch_size out_seq_length
patch_size patch_tokenizer_type pretrain_script print_checkpoint_structure prompt_path qk_nope_head_dim qk_rope_head_dim
save_dir save_path shared_moe_ffn_hidden_size source_seq_len spatial_merge_size synchronizer target_ckpt_format
target_decoder_first_pipeline_num_layers target_decoder_last_pipeline_num_layers target_expert_model_parallel_size
target_expert_tensor_parallel_size target_num_layers_per_virtual_pipeline_stage target_params_dtype
target_pipeline_model_parallel_size target_seq_len target_tensor_model_parallel_size task_list temporal_patch_size
text_generate_gt_file text_generate_input_file text_generate_output_file time train_data train_iters_per_epoch
train_mode transformer_timers tune_mm_mlp_adapter use_gpu use_te use_thumbnail use_tiling use_tutel valid_data verbosity
version vision_model_type vision_tower z_loss_weight
"""
# The readers leave these beside the keys that hold the same setting, or pass them on for the tokenizer.
BESIDE = """
group_query_attention layernorm_zero_centered_gamma merge_file orig_vocab_size tiktoken_pattern tokenizer_model
tokenizer_type vocab_file
"""

# These are known not to change what a model computes.
INERT = frozenset((BRIDGE + SLIME + MILES + SWIFT + PAI + BESIDE).split())
INERT_PREFIXES = (
    *("sglang_", "vllm_", "rollout_", "session_", "slime_router_", "miles_router_", "update_weight_"),  # generation
    *("wandb_", "mlflow_", "swanlab_", "dashboard_", "dumper_", "ci_"),  # logs and checks
    *("opd_", "teacher_", "multi_lora_"),  # other models than the one saved
)
# These do, unless they have these values.
ONLY: dict[str, Any] = {
    # Megatron-Bridge. The reader of the run config leaves out the plain specs, and the YaRN factor that it maps.
    **dict.fromkeys(("transformer_layer_spec", "mtp_layer_spec", "mtp_layer_spec_transform", "model_builder")),
    **dict.fromkeys(("transformations", "peft")),
    "pre_wrap_hooks": [],
    "post_wrap_hooks": [],
    "use_transformer_engine_full_layer_spec": False,
    "yarn_rotary_scaling_factor": 1,
    # slime and miles, with their patches of Megatron
    **dict.fromkeys(("custom_model_provider_path", "custom_megatron_init_path", "lora_adapter_path")),
    **dict.fromkeys(("custom_megatron_before_log_prob_hook_path", "custom_megatron_before_train_step_hook_path")),
    **dict.fromkeys(("use_gated_attention", "post_self_attn_layernorm", "post_mlp_layernorm"), False),
    "enable_witness": False,
    "multi_lora_n_adapters": 0,
    # ms-swift
    **dict.fromkeys(("train_type", "tuner_type"), "full"),
    **dict.fromkeys(("quant_method", "layer_types", "engram_tokenizer_map")),
    **dict.fromkeys(("mrope_interleaved", "linear_decoupled_in_proj", "mtp_shared_weights"), False),
    "task_type": "causal_lm",  # or one of those that the Score block maps
    "partial_rotary_factor": 1,
    "megatron_extra_kwargs": {},
    # Pai-Megatron-Patch's own models
    **dict.fromkeys(("use_alibi_mask", "use_bloom_alibi_mask", "position_encoding_2d"), False),
    **dict.fromkeys(("use_llama2_rotary_position_embeddings", "use_mistral_rotary_position_embeddings"), False),
    **dict.fromkeys(("use_normhead", "embed_layernorm", "enable_shared_expert", "use_multi_token_prediction"), False),
    **dict.fromkeys(("glu_activation", "attention_head_type", "n_head_kv")),
    **dict.fromkeys(("add_bias_linear_fc", "add_bias_attn_fc"), True),
    "rotary_scale_factor": 1,
    "transformer_type": "megatron",
}
