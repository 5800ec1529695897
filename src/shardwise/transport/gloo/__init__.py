"""Gloo, between hosts and wherever the C core is missing."""
