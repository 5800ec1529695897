"""Mixtures of experts: where their weights lie, and the one op that runs them on any mesh."""
