"""The worker as a process: its threads, its health, and its start and end."""
