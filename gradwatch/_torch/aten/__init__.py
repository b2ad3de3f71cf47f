"""Judges each aten kernel of a live step, as it runs, by backward stability."""
