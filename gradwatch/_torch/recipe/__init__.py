"""Evidence that a step follows the wrong recipe: its objective, its data, its modes, its schedule and its resume."""
