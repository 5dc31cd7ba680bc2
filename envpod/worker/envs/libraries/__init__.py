"""Other libraries' envs, served unchanged. No library is imported until one of its envs is met."""
