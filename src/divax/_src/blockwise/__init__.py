"""`blockwise`: any loss of several terms, from one projection of each block of rows."""
