"""Integer helpers for the host. Triton's own cost microseconds, hundreds of times a step."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
