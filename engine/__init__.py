"""Tensors, ops, gradients and graphs."""
