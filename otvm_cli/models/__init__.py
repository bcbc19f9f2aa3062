"""The two models, behind the interface in `interface.py`."""
