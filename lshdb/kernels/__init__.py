"""The compiled inner loops, and the only code that imports numba.

Importing numba is slow, so modules that `import lshdb` loads write `kernels.storage.records.f()`,
which imports the kernel's module at first use.
"""

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING


def import_submodule(package_name: str, name: str) -> ModuleType:
    """The `__getattr__` of this package and of its subpackages."""
    if name.startswith("_"):
        raise AttributeError(name)
    return import_module(f"{package_name}.{name}")


if TYPE_CHECKING:
    from lshdb.kernels import catalog as catalog
    from lshdb.kernels import join as join
    from lshdb.kernels import storage as storage
else:
    __getattr__ = partial(import_submodule, __name__)
