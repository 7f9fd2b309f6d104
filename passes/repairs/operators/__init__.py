"""The repairs of standard operators, by family."""
