"""The published model: STM propagation, FBA alpha prediction, and the refinement module."""
