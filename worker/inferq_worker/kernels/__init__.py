"""The fused operations that models are written in: one interface, a back end per device."""
