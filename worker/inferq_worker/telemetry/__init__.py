"""Where the time and the tokens go."""
