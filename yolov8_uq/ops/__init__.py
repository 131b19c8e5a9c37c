"""Tensor algorithms that know no detector."""
