"""Passes that give the data of matrix products another shape."""
