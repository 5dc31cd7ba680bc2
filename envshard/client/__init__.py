"""The I/O that the blocking and the asyncio client share."""
