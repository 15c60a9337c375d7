"""A tuning report for people: in a terminal, or as a page."""
