"""Vision towers, which turn a tile's pixels into the vectors that stand for its tokens."""
