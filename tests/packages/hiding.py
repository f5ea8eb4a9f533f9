"""For a child process that is to run as if `kernels` were not installed."""

import sys
from importlib.machinery import PathFinder


def hide_kernels():
    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            spec = super().find_spec(name, path, target)
            return None if name == "kernels" and spec and "-packages" in spec.origin else spec

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
