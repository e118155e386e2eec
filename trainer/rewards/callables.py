"""A function or class from Python becomes a file, which is named and shipped like any other."""

import base64
import inspect
import io
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cloudpickle

from trainer.cache import save_by_content
from trainer.errors import InputError

_FILE = '''\
"""The callable `{name}`, saved by autotune with the values that it refers to."""

import base64 as _base64
import pickle as _pickle
import sys as _sys

_sys.path += {folders!r}
{name} = _pickle.loads(_base64.b64decode({pickled!r}))
'''
_NOTEBOOK_CELL = re.compile(r".*/ipykernel_\d+/\d+\.py|<ipython-input-.*>")


def as_specs(value: object) -> object:
    """`value`, with each callable in it replaced by its `file.py:name`."""
    if isinstance(value, list | tuple):
        return [as_specs(item) for item in value]
    return _saved(value) if callable(value) else value


class _Identity(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs from one Python to the next, so that a repeated call resumes."""

    def persistent_id(self, part: object) -> object:
        if isinstance(part, set | frozenset):
            return sorted(map(repr, part))
        drawn = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID  # a random id for each class
        return 0 if type(part) is str and (part in drawn or _NOTEBOOK_CELL.match(part)) else None


def _saved(function: Callable[..., object]) -> str:
    inner = function.func if isinstance(function, partial) else function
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
        _Identity(identity := io.BytesIO()).dump(function)
    except Exception as error:  # Pickling runs the objects' own code.
        raise InputError(
            f"`{name}` runs in a process of its own, and cannot be sent there ({error}); "
            "put it in a file, and name it as `file.py:name`"
        ) from None
    finally:
        if own:
            cloudpickle.unregister_pickle_by_value(module)
    installed = (sys.prefix, sys.base_prefix)
    folders = sorted({os.path.abspath(one) for one in sys.path if not one.startswith(installed)})
    text = _FILE.format(name=name, folders=folders, pickled=pickled).encode()
    # For the owner alone: a closure may hold a key.
    path = save_by_content(name, ".py", text, base64.b64encode(identity.getvalue()), mode=0o600)
    return f"{path}:{name}"
