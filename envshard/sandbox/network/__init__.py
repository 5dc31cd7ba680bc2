"""A sandbox's only way out: a proxy that reaches the hosts which are allowed."""
