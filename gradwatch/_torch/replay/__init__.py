"""Runs a recording, or a part of one, on a path."""
