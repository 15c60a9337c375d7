"""A model's files: its folder or GGUF file, the weights in it, and LoRA adapters."""
