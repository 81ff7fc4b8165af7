"""OpenAI's embeddings, and vLLM's rerank and score."""
