"""What an env has that outlives a reset, or that its pickle would lack."""
