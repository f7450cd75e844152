"""From files and options to a `LoadedModel`: its device, limits, runner and scheduler."""
