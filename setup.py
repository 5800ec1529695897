"""Builds the C cores. They are optional: without a compiler the install succeeds and slower paths take over."""

from glob import glob

from setuptools import Extension, setup


def core(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob(f"{folder}/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=["-std=c11", "-O3"],
        py_limited_api=True,
        optional=True,
    )


cores = [
    core("shardwise.transport._shm", "src/shardwise/transport/shm/csrc"),
    core("shardwise.tensor._random", "src/shardwise/tensor/csrc"),
]
setup(
    ext_modules=[extension for extension in cores if extension.sources],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
