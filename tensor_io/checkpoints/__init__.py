"""Checkpoints: each format says where its tensors are, and one loader fetches them."""
