"""The compiled modules: the kernel for audio, and the scan of pickled tokens. All else is in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

COMPILED = ["tarred_datasets.audio.kernel._native", "tarred_datasets.formats.tokens._scan"]


def extension(name: str) -> Extension:
    """It is made of the C files in its folder."""
    folder = name.rpartition(".")[0].replace(".", "/")
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob(f"{folder}/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden"],
        py_limited_api=True,
        optional=True,  # Without a compiler the package gives the same samples, more slowly.
    )


if sysconfig.get_config_var("Py_GIL_DISABLED"):  # Free-threaded Python has no stable ABI.
    setup()
else:
    setup(ext_modules=list(map(extension, COMPILED)), options={"bdist_wheel": {"py_limited_api": "cp311"}})
