"""Finding, checking and loading a checkpoint, and the decoder that runs it."""
