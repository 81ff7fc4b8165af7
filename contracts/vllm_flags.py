"""vLLM's settings that Stillup doesn't have: the harmless ones, and those that it must refuse."""

# They steer vLLM's internals or its logging. True marks those that take a value.
WITHOUT_EFFECT = {
    "async_scheduling": False,
    "compilation_config": True,
    "disable_async_output_proc": False,
    "disable_cascade_attn": False,
    "disable_frontend_multiprocessing": False,
    "disable_log_requests": False,
    "disable_log_stats": False,
    "disable_uvicorn_access_log": False,
    "distributed_executor_backend": True,
    "enable_flashinfer_autotune": False,
    "enable_prompt_tokens_details": False,
    "enable_reasoning": False,
    "enable_server_load_tracking": False,
    "enable_tokenizer_info_endpoint": False,
    "fully_sharded_loras": False,
    "guided_decoding_backend": True,
    "max_cudagraph_capture_size": True,
    "max_log_len": True,
    "max_parallel_loading_workers": True,
    "max_seq_len_to_capture": True,
    "multi_step_stream_outputs": False,
    "optimization_level": True,
    "prefix_caching_hash_algo": True,
    "safetensors_load_strategy": True,
    "specialize_active_lora": False,
    "tokenizer_mode": True,
    "use_tqdm_on_load": False,
    "use_v2_block_manager": False,
    "worker_use_ray": False,
}

# By a word in the setting's name.
_REFUSED = {
    "speculative": "Put it in --speculative-config",
    "spec": "Put it in --speculative-config",
    "ngram": "Put it in --speculative-config",
    "rope": "Put it in --hf-overrides, under rope_scaling or rope_theta",
    "data": "Give --data-parallel-size alone: Ray places the engines",
    "offload": "Stillup keeps all weights on the device. Use more GPUs, or quantize",
}

# By the whole name.
_ALTERNATIVES = {
    "host": "In a Serve config, it goes under http_options",
    "port": "In a Serve config, it goes under http_options",
    "config": "In a Serve config, write the file's settings under args",
    "allowed_local_media_path": "No request can read the server's files. Send data: URLs",
    "device_ids": "Set CUDA_VISIBLE_DEVICES",
    "enable_ssl_refresh": "Restart the server to load a new certificate",
    "kv_offloading_backend": "Set --swap-space, in GiB for each GPU",
    "kv_offloading_size": "Set --swap-space, in GiB for each GPU",
    "num_replicas": "Set data_parallel_size, or put it under deployments in a Serve config",
    "lora_dtype": "Adapters take the model's dtype",
    "lora_target_modules": "An adapter changes all the modules that it has tensors for",
    "nnodes": "Start Ray on each node, and give --ray-address",
    "shutdown_timeout": "Set --drain-timeout",
    "task": "Leave it out, or set --runner",
    "tokenizer_revision": "Download that tokenizer, and give its folder as --tokenizer",
}

# The rest of `vllm serve`'s flags, in version 0.26 and some before it. None of them is a typing
# mistake, so a suggestion of a similar name would mislead.
_OTHER_FLAGS = """
    additional_config aggregate_engine_logging all2all_backend allow_credentials
    allow_deprecated_quantization allowed_headers allowed_local_media_path
    allowed_methods attention_config calculate_kv_scales chat_template_content_format code_revision
    collect_detailed_traces config_format convert cp_kv_cache_interleave_size
    cpu_distributed_timeout_seconds cpu_offload_gb cpu_offload_params cuda_graph_sizes
    cudagraph_capture_sizes cudagraph_metrics data_parallel_address data_parallel_backend
    data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb
    data_parallel_rank data_parallel_rpc_port data_parallel_size_local
    data_parallel_start_rank data_parallel_supervisor_port dbo_decode_token_threshold
    dbo_prefill_token_threshold dcp_comm_backend dcp_kv_cache_interleave_size
    decode_context_parallel_size default_mm_loras device_ids diffusion_config
    disable_access_log_for_endpoints disable_chunked_mm_input disable_fastapi_docs
    disable_hybrid_kv_cache_manager disable_mm_preprocessor_cache
    disable_nccl_for_dp_synchronization disable_sliding_window distributed_timeout_seconds
    dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s
    dp_supervisor_probe_timeout_s ec_transfer_config enable_bf16x3_router_gemm
    enable_cumem_allocator enable_dbo enable_elastic_ep enable_ep_weight_filter enable_eplb
    enable_flash_late_interaction enable_force_include_usage
    enable_layerwise_nvtx_tracing enable_log_deltas enable_log_outputs
    enable_logging_iteration_details enable_mamba_cache_stochastic_rounding
    enable_mfu_metrics enable_mixed_moe_lora_format enable_mm_embeds enable_moe_shared_loras
    enable_multimodal_encoder_data_parallel enable_offline_docs enable_per_request_metrics
    enable_prompt_adapter enable_prompt_embeds enable_request_id_headers
    enable_return_routed_experts enable_sleep_mode enable_ssl_refresh
    enable_tower_connector_lora engine_use_ray eplb_config exclude_tools_when_tool_choice_none
    expert_placement_strategy fail_on_environ_validation fingerprint_mode fingerprint_value
    gdn_prefill_backend grpc guided_decoding_disable_additional_properties
    guided_decoding_disable_any_whitespace guided_decoding_disable_fallback h11_max_header_count
    h11_max_incomplete_event_size headless hf_config_path ignore_patterns interleave_mm_strings
    io_processor_plugin ir_op_priority jit_monitor_mode jit_monitor_verbose kernel_config
    kv_cache_dtype_skip_layers kv_cache_metrics kv_cache_metrics_sample kv_events_config
    kv_offloading_backend kv_offloading_size kv_sharing_fast_prefill kv_transfer_config
    linear_backend log_config_file log_error_stack
    logits_processor_pattern logits_processors logprobs_mode long_prefill_token_threshold lora_dtype
    lora_target_modules mamba_backend mamba_block_size mamba_cache_dtype
    mamba_cache_mode mamba_cache_philox_rounds mamba_ssm_cache_dtype master_addr master_port
    max_context_len_to_capture max_long_partial_prefills
    max_num_partial_prefills max_num_scheduled_tokens max_prompt_adapter_token max_prompt_adapters
    media_io_kwargs middleware mm_encoder_attn_backend mm_encoder_attn_dtype
    mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path
    mm_encoder_only mm_encoder_tp_mode mm_ipc_gpu_memory_gb mm_processor_cache_gb
    mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_tensor_ipc
    model_class_overrides model_impl model_loader_extra_config moe_backend nnodes node_rank
    num_lookahead_slots numa_bind numa_bind_cpus numa_bind_nodes offload_backend offload_group_size
    offload_num_in_group offload_params offload_prefetch_step
    override_attention_dtype override_neuron_config override_pooler_config performance_mode
    pooler_config preemption_mode prefill_context_parallel_size prefill_schedule_interval
    prefix_match_unit profiler_config prompt_adapters pt_load_map_location quantization_config
    quantization_param_path ray_workers_use_nsight reasoning_config reasoning_parser_plugin
    renderer_num_workers response_role return_tokens_as_token_ids
    safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_cls
    scheduler_delay_factor scheduler_reserve_full_isl
    show_hidden_metrics_for_version shutdown_timeout skip_mm_profiling skip_tokenizer_init
    spec_method spec_model spec_tokens stream_interval structured_outputs_config
    task tokenizer_pool_extra_config tokenizer_pool_size tokenizer_pool_type tokenizer_revision
    tokens_only tool_parser_plugin tool_server trust_request_chat_template ubatch_size uds
    use_fp64_gumbel video_pruning_rate watermark weight_transfer_config worker_cls
    worker_extension_cls
"""
UNSUPPORTED = frozenset(_OTHER_FLAGS.split())
SHORT_FORMS = {
    "ac": "attention_config",
    "cc": "compilation_config",
    "dc": "diffusion_config",
    "dcp": "decode_context_parallel_size",
    "dp": "data_parallel_size",
    "dpa": "data_parallel_address",
    "dpb": "data_parallel_backend",
    "dpe": "data_parallel_external_lb",
    "dph": "data_parallel_hybrid_lb",
    "dpl": "data_parallel_size_local",
    "dpm": "data_parallel_multi_port_external_lb",
    "dpn": "data_parallel_rank",
    "dpp": "data_parallel_rpc_port",
    "dpr": "data_parallel_start_rank",
    "n": "nnodes",
    "pcp": "prefill_context_parallel_size",
    "r": "node_rank",
}


def refusal(name: str) -> str | None:
    """What to do instead, if there is anything to say."""
    if name in _ALTERNATIVES:
        return _ALTERNATIVES[name]
    return next((_REFUSED[word] for word in name.split("_") if word in _REFUSED), None)
