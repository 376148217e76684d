"""Saving, exporting and uploading models."""
