"""The Triton kernels.

Each reads the step's row count from device memory, so a grid may be larger than the step: that
is how one captured graph serves a bucket of batch sizes. Rows past the count write nothing.
"""
