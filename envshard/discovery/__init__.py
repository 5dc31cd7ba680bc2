"""A target in, a changing list of shards out."""
