"""Passes that move positions into channels, so that thin, strided and upsampling layers fill the Tensor Cores."""
