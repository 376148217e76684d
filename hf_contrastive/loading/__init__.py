"""Data sources to datasets, streams, corpora and held-out splits."""
