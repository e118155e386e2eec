"""A reward given as a Python callable becomes a file, which is named and shipped like any other."""

import base64
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from trainer.cache import UNWRITABLE, cache_folder

_FILE = '''\
"""The callable `{name}`, saved by autotune with the values that it refers to."""

import base64 as _base64
import pickle as _pickle
import sys as _sys

_sys.path += {folders!r}
{name} = _pickle.loads(_base64.b64decode({pickled!r}))
'''


def as_specs(value: object) -> object:
    """`value`, with each callable in it replaced by its `file.py:name`."""
    if isinstance(value, list | tuple):
        return [as_specs(item) for item in value]
    return _saved(value) if callable(value) else value


def _saved(function: Callable[..., object]) -> str:
    import cloudpickle  # type: ignore[import-untyped]

    inner = getattr(function, "func", function)  # inside a `functools.partial`
    name = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__)).strip("_")
    name = name if name.isidentifier() and name != "lambda" else "function"
    # The user's own module goes by value, so that an edit or a changed global is a new reward.
    module = inspect.getmodule(inner)
    source = Path(getattr(module, "__file__", None) or "site-packages")
    own = module and "site-packages" not in source.parts
    own = own and getattr(module, "__name__", "") not in cloudpickle.list_registry_pickle_by_value()
    try:
        if own:
            cloudpickle.register_pickle_by_value(module)
        pickled = base64.b64encode(cloudpickle.dumps(function))
    except Exception as error:  # Pickling runs the objects' own code.
        raise ValueError(
            f"`{name}` runs in a process of its own, and cannot be sent there ({error}); "
            "put it in a file, and name it as `file.py:name`"
        ) from None
    finally:
        if own:
            cloudpickle.unregister_pickle_by_value(module)
    installed = (sys.prefix, sys.base_prefix)
    folders = sorted({os.path.abspath(one) for one in sys.path if not one.startswith(installed)})
    text = _FILE.format(name=name, folders=folders, pickled=pickled)
    cache = cache_folder() / "rewards"
    path = cache / f"{name}_{hashlib.sha256(pickled).hexdigest()[:16]}.py"
    partial = path.with_suffix(f".{os.getpid()}")
    try:
        # For the owner alone: a closure may hold a key.
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            partial.write_text(text, encoding="utf-8")
            partial.rename(path)
    except OSError as error:
        problem = f"cannot save `{name}` in {cache} ({error.strerror})"
        raise ValueError(f"{problem}; {UNWRITABLE}") from None
    return f"{path}:{name}"
