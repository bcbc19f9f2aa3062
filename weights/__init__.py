"""The default weights, installed as `otvm_weights`."""
