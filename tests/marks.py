"""Divides a test's parameters between the quick run and the full one."""

import pytest


def slow_but(values, *quick):
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]
