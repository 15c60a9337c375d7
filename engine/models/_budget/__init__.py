"""Running within a memory budget: the weights that fit stay, and the rest are streamed."""

from ._account import CommandBudget

__all__ = ["CommandBudget"]
