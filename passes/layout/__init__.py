"""Passes that change the rank of tensors or the order of their axes, so that reshapes and Transposes go."""
