"""The row engine: turns rows of classes into one number each, under every transform."""
