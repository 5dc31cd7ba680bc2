"""Runs one slot's orders on its instance, wherever a host calls for that."""
