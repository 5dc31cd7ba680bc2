"""The JSON protocols. Each translates its requests into calls on one table, `Episodes`."""
