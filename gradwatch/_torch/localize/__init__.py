"""Finds the operator behind wrong gradients, and writes its repro bundle."""
