"""Distributions of distrax, numpyro, TFP and SciPy: as forms if they can be, or as they are."""
