"""Embedding models and rerankers, which sentence-transformers runs. Both are called encoders."""
