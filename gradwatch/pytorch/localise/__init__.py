"""Finds the operator behind wrong gradients. Nothing here runs during a healthy check."""
