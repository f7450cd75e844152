"""The `inferq` program."""
