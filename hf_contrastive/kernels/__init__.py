"""Faster or smaller replacements for torch operators, mostly for the CPU."""
