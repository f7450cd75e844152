"""From a planned step to the model's inputs, and back to tokens."""
