"""The kinds of host. The protocol's side knows only their interface, in `worker/host.py`."""
