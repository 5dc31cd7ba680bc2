"""Runs a sandbox on the machine's own kernel. `inside` has the other side."""
