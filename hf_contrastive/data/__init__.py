"""Canonical rows to tokens and batches."""
