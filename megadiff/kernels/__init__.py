"""Attention back ends, the chunked head and FP8 linears."""
