"""The cache for programs that are not Python: an HTTP endpoint, and a mounted folder."""
