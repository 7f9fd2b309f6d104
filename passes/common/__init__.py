"""Arithmetic and rewriting steps that several built-in passes share."""
