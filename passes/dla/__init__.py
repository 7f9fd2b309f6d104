"""Passes that keep layers on a Jetson's DLA: its limits, the operators that it lacks, and detectors' heads."""
