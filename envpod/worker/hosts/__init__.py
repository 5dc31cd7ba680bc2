"""The kinds of host. The protocol's side knows only their interface, in `calls/host.py`."""
