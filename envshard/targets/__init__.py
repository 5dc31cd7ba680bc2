"""Turns a target into a changing list of shards."""
