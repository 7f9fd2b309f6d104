"""Chooses rewrites by timing them."""
