"""Attention over packed texts."""
