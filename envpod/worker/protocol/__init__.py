"""The shard's side of the stream: its clients, their slots and their turns."""
