"""What happens when shards come and go, and when a checkpoint is saved or restored."""
