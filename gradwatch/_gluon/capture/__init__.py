"""Records the live step: its operators, its gradient norms and its update. Every patch and private API is here."""
