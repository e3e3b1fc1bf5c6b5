"""Reading users' tables and logs, writing policies, and saving models, solutions and fits."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
