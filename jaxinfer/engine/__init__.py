"""Requests in, tokens out: the Python API, the step loop and the scheduler."""
