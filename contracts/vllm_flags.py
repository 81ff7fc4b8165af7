"""vLLM's settings that Stillup doesn't have: the harmless ones, and those that it must refuse."""

# They steer vLLM's internals or its logging. True marks those that take a value.
WITHOUT_EFFECT = {
    "async_scheduling": False,
    "compilation_config": True,
    "disable_async_output_proc": False,
    "disable_custom_all_reduce": False,
    "disable_frontend_multiprocessing": False,
    "disable_log_requests": False,
    "disable_log_stats": False,
    "disable_uvicorn_access_log": False,
    "distributed_executor_backend": True,
    "enable_log_requests": False,
    "enable_prompt_tokens_details": False,
    "enable_reasoning": False,
    "guided_decoding_backend": True,
    "max_log_len": True,
    "max_seq_len_to_capture": True,
    "multi_step_stream_outputs": False,
    "tokenizer_mode": True,
    "use_v2_block_manager": False,
    "worker_use_ray": False,
}

# By a word in the setting's name.
_REFUSED = {
    "lora": "Stillup has no LoRA. Merge the adapter into the model first",
    "speculative": "Stillup has no speculative decoding",
    "ngram": "Stillup has no speculative decoding",
    "mm": "Stillup serves text only",
    "media": "Stillup serves text only",
    "expert": "Stillup runs no mixture-of-experts models",
    "rope": "Put it in --hf-overrides, under rope_scaling or rope_theta",
    "ssl": "Stillup has no TLS. Put a reverse proxy in front of it",
    "data": "For data parallelism, set num_replicas in a Serve config",
    "offload": "Stillup keeps all weights on the device. Use more GPUs, or quantize",
}


def refusal(name: str) -> str | None:
    return next((_REFUSED[word] for word in name.split("_") if word in _REFUSED), None)
