"""Finds the passes, and runs them in rounds of propose, choose and apply."""
