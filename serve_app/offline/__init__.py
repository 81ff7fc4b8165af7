"""An engine with no port, for `stillup.LLM` and `stillup run-batch`."""
