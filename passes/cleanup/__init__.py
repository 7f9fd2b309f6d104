"""Passes that tidy an export. They run first, and no estimate of time judges them."""
