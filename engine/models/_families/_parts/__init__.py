"""What families are put together from, and what they are given to work with."""
