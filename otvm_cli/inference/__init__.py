"""Inference on arrays: the step, the memory bank, a subject's predictor, and the runtime."""
