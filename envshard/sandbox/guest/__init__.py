"""What runs inside gVisor, beside `inside`. It imports as little as that does."""
