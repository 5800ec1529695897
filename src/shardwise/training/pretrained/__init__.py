"""Weights in the files of their own library: reading each rank's shards, and writing the whole model."""
