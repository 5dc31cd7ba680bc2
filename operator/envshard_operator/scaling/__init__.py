"""Sizes an autoscaled set by the load of its shards."""
