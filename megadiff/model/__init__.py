"""The network and its KV cache, in plain torch."""
