from dataclasses import fields

import pytest

from gradwatch._core.options import OptionKeywords, Options


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"every_n_step": 1}, "unknown option 'every_n_step'; choose from every_n_steps"),
        ({"every_n_steps": 0}, "from 1 up"),
        ({"every_n_steps": True}, "from 1 up"),
        ({"budget": 5}, "at most 1"),
        ({"budget": "0.01"}, "a share of training time"),
        ({"params": 3}, "glob"),
        ({"ignore": [None]}, "glob"),
        ({"paths": ["float65"]}, "unknown path 'float65'"),
        ({"paths": []}, "unknown path"),
        ({"paths": "reference"}, "needs reference="),
        ({"scope": "layers"}, "unknown scope"),
        ({"on_alert": {"nan": "skip"}}, "unknown alert kind or suspicion 'nan'"),
        ({"on_alert": {"spike": "drop"}}, "unknown on_alert action"),
        ({"on_alert": "abort"}, "unknown on_alert action"),
        ({"log_dir": 3}, "must be a path"),
        ({"repro_bundles": "false"}, "repro_bundles must be True, False or 'data', not 'false'"),
        ({"rerun_spikes": "no"}, "rerun_spikes must be True or False"),
    ],
)
def test_a_bad_option_is_named(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Options.parse(given)


def test_the_keywords_that_editors_show_are_the_options():
    assert list(OptionKeywords.__annotations__) == [field.name for field in fields(Options)]
    assert not OptionKeywords.__required_keys__


def test_params_select_in_the_models_order():
    names = ["a.weight", "a.bias", "b[0].weight"]
    assert Options(params=["b[0].weight", "*.bias"]).select(names) == names[1:]
    assert Options(params=lambda name: "weight" in name).select(names) == names[::2]
    with pytest.raises(ValueError, match=r"'c\*' matches no parameter; the names are a.weight"):
        Options(params=["a*", "c*"]).select(names)


def test_a_path_is_wanted_by_name_or_by_all_and_a_reference_by_being_given():
    assert [Options(paths=paths).wants("cpu") for paths in ("auto", "all", "cpu", ["native"])] == [0, 1, 1, 0]
    assert Options(reference=print).wants("reference") and not Options(paths="all").wants("reference")
