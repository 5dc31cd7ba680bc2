"""Makes an env from its name, and gives it Gymnasium's interface."""
