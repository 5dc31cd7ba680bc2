"""Reads a folder of recordings."""
