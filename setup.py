"""The C kernels. The rest of the build is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

SOURCES = "worker/inferq_worker/kernels/cpu/csrc"

setup(
    ext_modules=[
        # A plain shared library, opened with ctypes. Without a compiler the install goes on, and
        # the worker falls back to the reference kernels.
        Extension(
            "inferq_worker.kernels.cpu._native",
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            libraries=["m"],
            extra_compile_args=[
                "-O3",
                "-g0",
                "-std=gnu11",
                "-pthread",
                "-ffp-contract=off",
                "-fno-math-errno",
                "-fno-strict-aliasing",
                "-fno-wrapv",
                "-fvisibility=hidden",
                "-Wno-sign-compare",
            ],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
