from quick import cheapest


def test_the_quick_run_takes_new_tests_and_the_cheapest_of_the_others():
    seconds = {"a": 3, "b": 1, "c": 2, "gone": 0}
    assert cheapest(["a", "b", "c", "new"], seconds, 4) == {"b", "c", "new"}
