"""Conformance: working records."""

from concurrent.futures import ThreadPoolExecutor

from tests.conformance.stores.samples import AWKWARD

EVERY_BYTE = bytes(range(256))


def test_removing_keys_leaves_the_others_and_the_time_to_live(store, advance_past):
    store.put("kept", {"a": b"1", "b": b"2"})
    store.put("brief", {"a": b"1", "b": b"2"}, ttl=0.05)
    for space in "kept", "brief", "absent":
        store.remove(space, ["a", "c"])
    advance_past(0.05)
    store.purge()
    assert (store.spaces(""), store.get_all("kept")) == (["kept"], {"b": b"2"})


def test_values_are_any_bytes(store):
    store.put("s", {"all": EVERY_BYTE, "empty": b"", "gone": b"x"})
    store.put("s", {"gone": None, "never": None})
    assert store.get_all("s") == {"all": EVERY_BYTE, "empty": b""}
    assert [store.get("s", key) for key in ("all", "empty", "gone")] == [EVERY_BYTE, b"", None]


def test_drop_empties_one_space(store):
    store.put("s", {"k": b"1"}, ttl=60)
    store.put("t", {"k": b"2"})
    store.drop("s")
    store.drop("never")
    assert (store.get_all("s"), store.get_all("t")) == ({}, {"k": b"2"})


def test_swap_needs_the_old_value(store):
    assert not store.swap("s", "k", b"", b"1")
    assert store.swap("s", "k", None, b"")
    assert not store.swap("s", "k", None, b"1")
    assert store.swap("s", "k", b"", EVERY_BYTE)
    assert store.swap("s", "k", EVERY_BYTE, None)
    assert store.get_all("s") == {}


def test_put_if_writes_all_or_nothing_and_returns_what_it_found(store, advance_past):
    assert store.put_if("s", "lock", b"", {"k": b"0"}) is None
    assert store.put_if("s", "lock", None, {"lock": b"", "k": b"1", "gone": b"x"}) is None
    assert store.put_if("s", "lock", None, {"k": b"2"}, ttl=0.02) == b""
    advance_past(0.02)
    assert store.put_if("s", "lock", b"", {"lock": EVERY_BYTE, "gone": None}) == b""
    assert store.get_all("s") == {"lock": EVERY_BYTE, "k": b"1"}
    assert store.put_if("s", "lock", EVERY_BYTE, {}, ttl=0.02) == EVERY_BYTE
    advance_past(0.02)
    assert store.get_all("s") == {}


def test_updates_from_many_threads_all_count(store):
    def count(_):
        return store.update("s", "k", lambda old: b"%d" % (int(old or 0) + 1))

    with ThreadPoolExecutor(4) as pool:
        assert sorted(map(int, pool.map(count, range(40)))) == list(range(1, 41))


def test_a_space_expires_whole_by_its_last_time_to_live(store, advance_past):
    for space in "put", "swap", "touched":
        store.put(space, {"first": b"1"}, ttl=60)
    store.put("put", {"second": b"2"}, ttl=0.02)
    store.swap("swap", "second", None, b"2", ttl=0.02)
    store.put("touched", {}, ttl=0.02)
    advance_past(0.02)
    assert [store.get_all("put"), store.get_all("touched"), store.get("swap", "first")] == [{}, {}, None]
    assert store.swap("put", "second", None, b"3")
    assert store.get_all("put") == {"second": b"3"}


def test_a_new_time_to_live_replaces_a_shorter_one(store, advance_past):
    for space, ttl in ("longer", 60), ("endless", None):
        store.put(space, {"k": b"1"}, ttl=0.05)
        store.put(space, {"k": b"2"}, ttl=ttl)
    advance_past(0.05)
    assert store.get("longer", "k") == store.get("endless", "k") == b"2"


def test_special_characters_in_names_are_preserved(store):
    for space in AWKWARD:
        store.put(space, {key: (space + key).encode() for key in AWKWARD})
        assert store.swap(space, space, (space + space).encode(), b"new")
    for space in AWKWARD:
        assert store.get_all(space) == {key: (space + key).encode() for key in AWKWARD} | {space: b"new"}


def test_spaces_are_listed_by_prefix(store, advance_past):
    for space in "a", "b", "b dropped", "b emptied", *(f"b*{name}" for name in AWKWARD), "c":
        assert store.swap(space, "k", None, b"1")
    store.put("b expired", {"k": b"1"}, ttl=0.02)
    store.put("b emptied", {"k": None})
    store.drop("b dropped")
    advance_past(0.02)
    starred = sorted(f"b*{name}" for name in AWKWARD)
    assert (store.spaces("b"), store.spaces("b*")) == (["b", *starred], starred)
