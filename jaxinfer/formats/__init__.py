"""Readers that turn every checkpoint format into the same tensors."""
