"""Evaluation in bulk: all-pairs tables, and comparisons of arrays and files."""
