"""Estimates of time under each GPU engine. They rank alternatives; they are no measurement."""
