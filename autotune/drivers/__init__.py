"""One supervisor, and what it needs from each kind of trainer."""
