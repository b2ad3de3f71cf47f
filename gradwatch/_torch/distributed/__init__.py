"""What ranks tell each other, and what only all of them together can check."""
