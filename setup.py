"""The C kernels. They use Python's stable ABI, unless Python is free-threaded and has none."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

KERNELS = Extension(
    "weightcast.formats.native._kernels",
    sorted(glob("formats/native/*.c")),
    depends=sorted(glob("formats/native/*.h")),
    libraries=["m"],
    # Without -fno-trapping-math, GCC won't vectorise a loop that picks between float results.
    # -ffp-contract=off stops it from fusing a multiply and an add, which would make the bytes depend on the CPU.
    extra_compile_args=["-O3", "-g0", "-fno-trapping-math", "-ffp-contract=off", "-fvisibility=hidden"],
    py_limited_api=HAS_STABLE_ABI,
    optional=True,
)

setup(ext_modules=[KERNELS], options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_ABI else {})
