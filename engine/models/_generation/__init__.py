"""Generation: the key-value cache, the decode step, batching and sampling."""
