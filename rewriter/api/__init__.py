"""The library's functions: `optimize`, `check` and the stages that they are made of."""
