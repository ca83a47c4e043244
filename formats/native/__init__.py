"""The C kernels. They are optional: every caller has a portable fallback that gives the same bytes."""

import os

try:
    from weightcast.formats.native import _kernels as kernels
except ImportError:
    BUILT = False
else:
    BUILT = True

__all__ = ["BUILT", "KERNEL_VARIABLE", "PORTABLE", "enabled", "kernels"]

KERNEL_VARIABLE = "WEIGHTCAST_KERNEL"
PORTABLE = "portable"


def enabled() -> bool:
    return BUILT and os.environ.get(KERNEL_VARIABLE) != PORTABLE
