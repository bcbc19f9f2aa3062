"""Metrics, scoring and timing. Matting imports none of this."""
