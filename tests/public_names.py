"""Lists the public names, signatures and command-line options of the minidl that is imported.

At a release, run `python -m tests.public_names > tests/public-names/VERSION.json`.
"""

import importlib
import inspect
import json
import types

MODULES = """minidl minidl.autograd minidl.autograd.functional minidl.compat minidl.compat.deepboof minidl.compat.dlib
minidl.compat.paddle minidl.compat.tensorflow minidl.cuda minidl.data minidl.explain minidl.lab minidl.layers
minidl.layers.functional minidl.nn minidl.nn.functional minidl.nn.init minidl.nn.utils minidl.nn.utils.parametrizations
minidl.optim minidl.optim.lr_scheduler minidl.training minidl.training.parallel minidl.utils minidl.utils.data"""
_GATHERING = ("minidl", "minidl.layers.functional", "minidl.nn.functional")  # all that they import is on offer


def parameters(value):
    """Such as ["x", "dim=None", "*", "dtype=None"], or None for what cannot be called."""
    if not callable(value) or not getattr(value, "__module__", "").startswith("minidl"):
        return None
    try:
        signature = inspect.signature(value.__init__ if isinstance(value, type) else value)
    except ValueError:
        return None
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    words = [str(p).split(" at 0x")[0] for p in plain]
    first = next((i for i, p in enumerate(plain) if p.kind in (p.KEYWORD_ONLY, p.VAR_POSITIONAL)), None)
    return words if first is None or words[first].startswith("*") else [*words[:first], "*", *words[first:]]


def offered(module):
    if hasattr(module, "__all__"):
        return module.__all__
    names = [name for name in dir(module) if not name.startswith("_")]
    if module.__name__ in _GATHERING:
        is_part = [name for name in names if isinstance(getattr(module, name), types.ModuleType)]
        return [name for name in names if name not in is_part or f"minidl.{name}" in MODULES.split()]
    return [name for name in names if getattr(getattr(module, name), "__module__", "") == module.__name__]


def members(cls):
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("minidl")]
    names = {name for owner in owners for name, value in vars(owner).items() if not name.startswith("_")}
    protocols = {
        name for owner in owners for name, value in vars(owner).items() if name.endswith("__") and callable(value)
    }
    return sorted((names | protocols) - {"__new__", "__init__", "computed"})  # only the engine calls `computed`


def options():
    from minidl.cli import _parser

    commands = next(action for action in _parser()._actions if action.dest == "command").choices
    return {
        name: sorted(flag for a in command._actions for flag in a.option_strings) for name, command in commands.items()
    }


def listing():
    found, seen = {}, set()
    for module_name in MODULES.split():
        module = importlib.import_module(module_name)
        for name in offered(module):
            value = getattr(module, name)
            found[f"{module_name}:{name}"] = parameters(value)
            if isinstance(value, type) and value not in seen:
                inherited = {member for base in value.__mro__ if base in seen for member in members(base)}
                seen.add(value)
                own = [member for member in members(value) if member in vars(value) or member not in inherited]
                found |= {f"{module_name}:{name}.{member}": parameters(getattr(value, member)) for member in own}
    return found | {f"command {name}": flags for name, flags in options().items()}


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in listing().items()) + "\n}")
