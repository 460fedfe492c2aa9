"""Flax modules: shared layers, and one file per architecture."""
