"""Runs a sandbox on the machine's kernel, or on gVisor's. `inside` and `guest` are its far side."""
