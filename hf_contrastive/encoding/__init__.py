"""Tokens to embeddings: backends, chunking and gradient caching."""
