"""Evaluation metrics, the comparison with the base model, and the HTML report."""
