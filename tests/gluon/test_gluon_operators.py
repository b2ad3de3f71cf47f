"""The table of operators."""

import pytest
from gluon_nets import IS_LAST_RELEASE

from gradwatch._gluon import operators
from gradwatch._gluon.capture import private


@pytest.mark.skipif(not IS_LAST_RELEASE, reason="older releases lack some of them")
def test_every_key_is_the_registered_name_of_an_operator():
    names = {name for name, _ in operators.TABLE}
    assert {private.operator_name(private._operator_handle(name)) for name in names} == names
