"""KV blocks kept off the device: prefix snapshots, and the swap of parked sequences."""
