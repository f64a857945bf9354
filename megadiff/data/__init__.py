"""Readers, tokenizers, shards and the sample order."""
