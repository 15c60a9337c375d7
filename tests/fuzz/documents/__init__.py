"""Fuzzing the parsers of structured files. The fuzzer must start before any is imported."""
