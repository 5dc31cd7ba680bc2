"""Runs a sandbox on the machine's kernel or on gVisor's, by talking to `inside` and `guest`."""
