import threading
from itertools import count

import pytest

from megadiff.data.prefetch import prefetch


def test_items_come_in_order_from_another_thread():
    items = list(prefetch(((index, threading.get_ident()) for index in range(20)), 3))
    assert [index for index, _ in items] == list(range(20))
    assert threading.get_ident() not in {thread for _, thread in items}


def test_an_error_comes_after_the_items_before_it():
    items = prefetch((1 // number for number in (1, 1, 0, 1)), 4)
    assert [next(items), next(items)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_closing_ends_the_thread_and_the_work():
    source, before = count(), set(threading.enumerate())
    items = prefetch(source, 2)
    next(items)
    items.close()
    assert set(threading.enumerate()) <= before
    assert next(source) <= 3
