"""What `stillup.LLM` sends and gets: raw text and tokens, as from vLLM's `LLM`."""
