"""Images on their way to a vision tower: fetched, decoded within limits, and cut to size."""
