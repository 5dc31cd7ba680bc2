"""What each slot has been through, and how an env is rebuilt from that."""
