"""Conversions of a whole model, which users ask for by a flag."""
