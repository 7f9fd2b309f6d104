"""Passes that merge linear layers, side by side or one after another, into one convolution."""
