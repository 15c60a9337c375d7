"""Running within a memory budget: the weights that fit stay, and the rest are streamed."""
