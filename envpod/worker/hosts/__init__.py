"""A host runs a shard's env calls. The protocol's side knows only the interface in `host.py`."""
