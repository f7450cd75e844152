"""From a request's bytes to a record that the engine can run, or to a refusal."""
