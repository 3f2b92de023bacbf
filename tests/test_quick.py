from types import SimpleNamespace

from quick import cheapest, slow_files_first


def test_the_quick_run_takes_new_tests_and_the_cheapest_of_the_others():
    seconds = {"a": 3, "b": 1, "c": 2, "gone": 0}
    assert cheapest(["a", "b", "c", "new"], seconds, 4) == {"b", "c", "new"}


def test_slow_files_come_first_and_keep_their_order():
    def item(name, mark):
        return SimpleNamespace(name=name, path=name[0], get_closest_marker=lambda _: mark)

    marks = {"a1": None, "b1": None, "b2": "slow", "c1": "slow", "d1": None, "d2": "slow"}
    ordered = slow_files_first([item(*pair) for pair in marks.items()])
    assert [item.name for item in ordered] == ["c1", "b1", "b2", "d1", "d2", "a1"]
