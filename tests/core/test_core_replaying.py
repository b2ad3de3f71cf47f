from concurrent.futures import ThreadPoolExecutor

import pytest

from gradwatch import is_replaying
from gradwatch._core.replaying import replaying


@pytest.mark.parametrize("all_threads", [False, True])
def test_other_threads_see_it_only_on_request(all_threads):
    with ThreadPoolExecutor() as pool, replaying(all_threads):
        assert is_replaying() and pool.submit(is_replaying).result() is all_threads


def test_it_nests_and_ends_with_an_error():
    with pytest.raises(KeyError), replaying():
        with replaying():
            pass
        assert is_replaying()
        raise KeyError
    assert not is_replaying()
