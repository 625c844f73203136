"""`fuseline.FileCheck`."""

import pytest

import fuseline
from fuseline import FileCheck

TEXT = "a.b one\ntwo two\n[[x]] three\n"


@pytest.mark.parametrize(
    "checks",
    [
        lambda c: c.check("one").check("three"),
        lambda c: c.check("[[x]]").check_not("two"),
        lambda c: c.check_not("a.*").check_not("three").check("two"),
        lambda c: c.check("a.b").check_next("two").check_next("three"),
        lambda c: c.check("one\n").check_next("two"),
        lambda c: c.check_count("two", 1).check_count("four", 0),
        lambda c: c.check_count("two", 2, exactly=True),
    ],
)
def test_checks_that_hold(checks):
    assert checks(FileCheck()).run(TEXT) is None


@pytest.mark.parametrize(
    "checks, message",
    [
        (lambda c: c.check("three").check("one"), 'expected "one"; from line 3'),
        (lambda c: c.check("one").check_not("two").check("three"), 'not expect "two"; from line 2'),
        (lambda c: c.check("one").check_next("three"), "on the next line"),
        (lambda c: c.check("a.b").check_next("one"), "on the next line"),
        (lambda c: c.check("three").check_next("x"), "on the next line"),
        (lambda c: c.check_count("two", 3), "3 times, but found 2"),
        (lambda c: c.check_count("two", 1, exactly=True), "did not expect"),
        (lambda c: c.check_count("two", 0), "did not expect"),
        (lambda c: c.check_count("two", -1), "0 or more"),
        (lambda c: c.check_next("one"), "an earlier match"),
        (lambda c: c.check(""), "some text"),
        (lambda c: c, "no checks"),
    ],
)
def test_checks_that_fail(checks, message):
    with pytest.raises(fuseline.Error, match=message):
        checks(FileCheck()).run(TEXT)
