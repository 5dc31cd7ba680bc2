"""What people do with a recording: look at it, play it again, and export it."""
