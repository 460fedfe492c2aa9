"""The ways in which models write tool calls: one file each, listed in `table.py`."""
