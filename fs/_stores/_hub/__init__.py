"""The Hugging Face Hub: repositories and buckets."""

from ._backend import HubBackend

__all__ = ["HubBackend"]
