"""Where each slot lives, and what it does next."""
