"""The methods and hooks by which a layer takes part in saving and loading."""

import copy

import pytest

import minidl
from minidl import nn


def counting(library):
    class Counting(library.nn.Linear):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    return library.nn.Sequential(Counting(1, 1), library.nn.Linear(1, 2))


def test_extra_state_goes_through_a_file(tmp_path):
    saved, loaded = counting(minidl), counting(minidl)
    saved[0].count = 7
    minidl.save(saved.state_dict(), tmp_path / "state")
    loaded.load_state_dict(minidl.load(tmp_path / "state"))
    assert loaded[0].count == 7
    assert list(saved.state_dict()) == list(counting(pytest.importorskip("torch")).state_dict())


def test_missing_extra_state_is_refused_unless_the_state_may_be_from_before_it_was_saved():
    model, state = counting(minidl), counting(minidl).state_dict()
    del state["0._extra_state"]
    with pytest.raises(RuntimeError, match=r"0\._extra_state"):
        model.load_state_dict(state)
    with pytest.warns(match="set_extra_state was not called"):
        model.load_state_dict(dict(state))
    assert model[0].weight.equal(state["0.weight"])


def test_a_failed_load_takes_back_what_earlier_layers_took():
    model, other = counting(minidl), counting(minidl)
    other[0].count, before = 7, copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"1\.bias has shape"):
        model.load_state_dict(other.state_dict() | {"1.bias": minidl.ones(3)})
    assert repr(model.state_dict()) == repr(before)


def calls_in(library):
    calls = []

    class Layer(library.nn.BatchNorm1d):
        _version = 3

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[f"{prefix}gain"] = destination.pop(f"{prefix}weight") + 1

        def _load_from_state_dict(self, state_dict, prefix, local_metadata, *rest):
            state_dict[f"{prefix}weight"] = state_dict.pop(f"{prefix}gain")
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
            calls.append((prefix, local_metadata["version"], self.weight.tolist(), copy.deepcopy(rest)))

    class Unsaved(library.nn.Linear):
        def state_dict(self, *args, **kwargs):
            calls.append(sorted(kwargs))

    model = library.nn.Sequential(Layer(1), Unsaved(1, 1))
    model.register_state_dict_pre_hook(lambda _, *args: calls.append(args))
    model.register_state_dict_post_hook(lambda _, state, *args: state.update(more=calls.append(args)))
    model.register_load_state_dict_pre_hook(lambda _, state, prefix, *args: calls.append((list(state), prefix)))
    model.register_load_state_dict_post_hook(lambda _, unmatched: unmatched.missing_keys.remove("1.bias"))
    return calls, tuple(model.load_state_dict(model.state_dict(), strict=False))


def test_methods_and_hooks_are_called_as_in_pytorch():
    assert calls_in(minidl) == calls_in(pytest.importorskip("torch"))


@pytest.mark.parametrize("spelling", ["_orig_mod.body.{}", "body._orig_mod.{}"])
def test_the_keys_of_a_model_that_pytorch_compiled_load(spelling):
    model, state = nn.ModuleDict({"body": nn.Linear(2, 2)}), nn.Linear(2, 2).state_dict()
    model.load_state_dict({spelling.format(key): value for key, value in state.items()})
    assert model["body"].weight.equal(state["weight"])


def test_a_layer_may_be_called_orig_mod():
    model = nn.ModuleDict({"_orig_mod": nn.Linear(2, 2)})
    assert model.load_state_dict(model.state_dict()) == ([], [])
