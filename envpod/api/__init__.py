"""The JSON protocols. Each only translates, to one table of episodes on the asyncio client."""
