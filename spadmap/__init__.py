"""Chlorophyll maps from multispectral and hyperspectral cameras. See docs/python.md.

These names, and those of `spadmap.train`, are the public API. The packages behind them may change in any release.
The names are listed in `__init__.pyi`, and each loads on first use, so that a command starts without NumPy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("train")  # it needs an extra, so `from spadmap import *` must not load it
