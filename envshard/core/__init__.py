"""Placement, journals and recovery, as a state machine with no I/O. Both clients run on it."""
