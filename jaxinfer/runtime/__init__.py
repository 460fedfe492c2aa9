"""Carries out a plan: loads weights onto devices and runs steps on them."""
