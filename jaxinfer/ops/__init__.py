"""The kernel contract, its XLA reference, and the choice of back end."""
