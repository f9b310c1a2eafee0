"""The forms that a distribution can take, and their validation."""
