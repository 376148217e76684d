"""Loading a model, its serving layout and its pooling."""
