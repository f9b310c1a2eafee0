"""Reads whatever a user passes as a distribution."""
