"""Fine-tuning, on the same definitions that generate."""
