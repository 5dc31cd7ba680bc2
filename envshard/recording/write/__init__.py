"""Turns captured results into episodes, on a thread of its own, and writes them."""
