"""From a set's spec to the objects that it owns. Nothing here does I/O."""
