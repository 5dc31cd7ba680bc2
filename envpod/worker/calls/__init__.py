"""Runs one slot's orders on its instance. A host chooses the thread, task or process."""
