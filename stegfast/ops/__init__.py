"""The registered torch ops, with their fake tensors and derivatives."""
