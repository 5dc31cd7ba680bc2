"""Runs inside gVisor, together with `inside`, and imports as little as that package does."""
