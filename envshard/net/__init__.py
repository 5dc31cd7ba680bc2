"""Sockets, for a client and for a worker alike."""
