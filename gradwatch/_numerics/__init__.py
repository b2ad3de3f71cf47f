"""Arrays in, judgements out. Nothing here knows a framework or the rest of gradwatch."""
