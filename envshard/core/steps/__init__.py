"""The data plane, which steps blocks of slots and knows nothing of recovery."""
