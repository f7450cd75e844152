"""The worker's side of Redis: taking requests, storing their events, and holding their leases."""
