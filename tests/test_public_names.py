"""The first promise: every call that a release offered still binds, with the same meaning and defaults."""

import json
import pkgutil
from pathlib import Path

import pytest

from tests.public_names import options, parameters

RELEASES = sorted(Path(__file__).with_name("public-names").glob("*.json"))
# autocast's first argument may now be a device too; tests/tensor/test_autocast.py makes the old calls.
NOW_BY_KEYWORD = {"minidl:autocast": ["*", "enabled=True"]}


def breaks(old, new):
    """Why a call that suited the parameters `old` may not suit `new`, if it may not."""
    if old is None or old == new:
        return None
    if new is None:
        return "it cannot be called"
    leading = next((i for i, word in enumerate(old) if word.startswith("*")), len(old))
    names = {word.partition("=")[0] for word in old}
    for i, word in enumerate(old):
        places = [j for j, other in enumerate(new) if other == word or other.startswith(f"{word}=")]
        if word != "*" and (not places or (i < leading and places != [i]) or (i < leading and "*" in new[:i])):
            return f"{word} has gone, moved or changed"
    required = [word for word in new if "=" not in word and not word.startswith("*") and word not in names]
    return f"{required[0]} is newly required" if required else None


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_name_is_still_there(release):
    faults, flags = {}, options()
    for name, old in (json.loads(release.read_bytes()) | NOW_BY_KEYWORD).items():
        if name.startswith("command "):
            faults[name] = set(old) - set(flags.get(name.split()[1], []))
            continue
        try:
            faults[name] = breaks(old, parameters(pkgutil.resolve_name(name)))
        except (AttributeError, ImportError):
            faults[name] = "it has gone"
    assert len(faults) > 1000
    assert {name: fault for name, fault in faults.items() if fault} == {}


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        ("x dim=0 more=1 * dtype=None", False),
        ("x=None dim=0 dtype=None", False),
        ("input dim=0 * dtype=None", True),
        ("x dim=1 * dtype=None", True),
        ("x more=1 dim=0 * dtype=None", True),
        ("x * dim=0 dtype=None", True),
        ("x dim=0", True),
        ("x dim=0 * dtype=None out", True),
    ],
)
def test_a_change_that_breaks_a_call_is_told_from_one_that_does_not(new, is_broken):
    assert bool(breaks(["x", "dim=0", "*", "dtype=None"], new.split())) == is_broken
