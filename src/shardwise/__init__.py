"""Write PyTorch for one device, say how it is sharded, and get the one-device answer.

Importing the package only registers the `torch.distributed` backend. The rest loads when a name is first used.
"""

import importlib as _importlib
import importlib.util as _util
import typing as _typing

from shardwise import errors as _errors
from shardwise.transport import backend as _backend

_backend.register()

if _typing.TYPE_CHECKING:
    from shardwise._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name[:1].isupper() and hasattr(_errors, name):  # an `except` clause must not wait for a slow import
            return getattr(_errors, name)
        if name.isidentifier() and _util.find_spec(f"{__name__}.{name}"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = _importlib.import_module(f"{__name__}._api")
            public = {each: value for each, value in vars(api).items() if not each.startswith("_")}
            globals().update(public, __all__=sorted(public))
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
