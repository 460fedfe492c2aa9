"""Decides what fits and where it goes, before any weight is read."""
