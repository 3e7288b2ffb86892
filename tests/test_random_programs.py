"""A quick slice of what tests/fuzz.py runs at length."""

import fuzz
import pytest
from random_programs import program
from support import slow_except


@pytest.mark.parametrize("seed", slow_except(range(60, 76), range(63, 67)))
def test_random_program_matches_eager(seed, tmp_path):
    assert fuzz.check(program(seed), tmp_path) == ("passed", "")


@pytest.mark.parametrize("seed", range(24))
def test_small_random_program_matches_eager(seed, tmp_path):
    assert fuzz.check(program(seed, is_small=True), tmp_path) == ("passed", "")


def test_planning_ends_when_a_call_reads_two_lists(tmp_path):
    assert fuzz.check(program(1151), tmp_path) == ("passed", "")


def test_a_wrong_gradient_is_caught_and_cut_down(tmp_path, monkeypatch):
    def with_wrong_sign(function, strict):
        return lambda x, *rest: function(2 * x.detach() - x, *rest)

    monkeypatch.setattr(fuzz.torch_anf, "compile", with_wrong_sign)
    outcome, reason = fuzz.check(program(3), tmp_path)
    assert outcome == "failed" and reason.startswith("plain gradient")
    assert len(fuzz.reduce(program(3), tmp_path, 20)) < len(program(3)) / 2
