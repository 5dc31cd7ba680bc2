"""Pools as the vector envs of other libraries. Each module needs the extra of its name."""
