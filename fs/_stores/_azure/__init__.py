"""Azure Blob Storage."""

from ._backend import AzureBackend

__all__ = ["AzureBackend"]
