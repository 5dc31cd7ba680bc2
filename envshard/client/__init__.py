"""What the blocking and the asyncio client share: it moves the core's bytes."""
