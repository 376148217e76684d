"""Loss functions over embeddings, independent of the model."""
