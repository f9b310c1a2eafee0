"""Parametric families, each in one file with its parameters and closed forms."""
