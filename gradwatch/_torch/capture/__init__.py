"""Records the live step: its operators, their values and their gradients. Every patch of torch is here."""
