"""One module a format. Each turns a file's headers into `Contents`."""
