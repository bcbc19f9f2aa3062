"""SAM 2.1 tiny, for a token grid of any shape and a memory bank that the caller owns."""
