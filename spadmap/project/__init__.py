"""A project: one directory with a farm's or an experiment's surveys, readings and results. See docs/project.md.

The names are listed in `__init__.pyi`, and each loads on first use, so that other commands start without them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
