"""Traces a run's first updates, for `gradwatch compare`."""
