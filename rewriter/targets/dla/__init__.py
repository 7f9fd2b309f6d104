"""Predicts what Jetson's Deep Learning Accelerator accepts. Nothing here was checked on the hardware."""
