import inspect
import itertools
import types

import pytest

from gradwatch._core.patch import patch, patched


def adding(word):
    return lambda original, *args, **kwargs: [*original(*args, **kwargs), word]


@pytest.fixture
def classes():
    class Base:
        def step(self, closure=None):
            return ["step"]

        @classmethod
        def apply(cls):
            return [cls.__name__]

    class Derived(Base):
        pass

    return Base, Derived


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_patches_are_undone_in_any_order(classes, order):
    base = classes[0]
    before, undo = base.step, {word: patch(base, "step", adding(word)) for word in "abc"}
    for word in order:
        undo.pop(word)()
        assert base().step() == ["step", *undo]
    assert base.step is before


@pytest.mark.parametrize("kind", ["subclass", "instance", "module"])
def test_the_owner_is_left_as_it_was_after_an_error(classes, kind):
    module = types.ModuleType("module")
    module.step = lambda: ["step"]
    owner = {"subclass": classes[1], "instance": classes[0](), "module": module}[kind]
    before = dict(vars(owner))
    with pytest.raises(KeyError), patched(owner, "step", adding("a")):
        assert (owner() if kind == "subclass" else owner).step() == ["step", "a"] and classes[0]().step() == ["step"]
        raise KeyError
    assert dict(vars(owner)) == before


def test_a_classmethod_still_gets_the_class_that_it_is_called_on(classes):
    with patched(classes[0], "apply", adding("a")):
        assert classes[1].apply() == ["Derived", "a"]
    assert classes[1].apply() == ["Derived"]


def test_a_wrapper_added_twice_runs_once_until_both_are_undone(classes):
    base, wrapper = classes[0], adding("a")
    first, second = patch(base, "step", wrapper), patch(base, "step", wrapper)
    assert base().step() == ["step", "a"]
    first()
    first()
    assert base().step() == ["step", "a"]
    second()
    assert base().step() == ["step"]


def test_someone_elses_later_wrapper_survives_the_undo(classes):
    optimizer = classes[0]()
    with patched(optimizer, "step", adding("ours")):
        inner = optimizer.step
        optimizer.step = lambda: [*inner(), "scheduler"]
    assert optimizer.step() == ["step", "scheduler"]


def test_the_signature_stays_and_decorate_sees_the_replacement(classes):
    decorated = []
    with patched(classes[0], "step", adding("a"), lambda function: decorated.append(function) or function):
        assert decorated == [classes[0].step]
        assert list(inspect.signature(classes[0].step).parameters) == ["self", "closure"]
