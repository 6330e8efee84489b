"""Checks how the speed benchmark picks a peer's best flags, judges targets and keeps its figures."""

import pytest

from bench.features.harness import Bench
from bench.features.inference import winners
from bench.features.table import BEST, IK, LLAMA, OURS, Entrant, Ratio, row, versus

RESULTS = {
    Entrant(OURS, "m"): {"prefill": 900, "decoding": 90, "launch": 3},
    Entrant(IK, "m", "-rtr"): {"prefill": 300, "decoding": 60, "launch": 4},
    Entrant(IK, "m"): {"prefill": 500, "decoding": 50, "launch": 1.5},
    Entrant(LLAMA, "m"): {"prefill": 200, "decoding": 75, "launch": 2},
    Entrant(LLAMA, "m", "--refused"): {},
}


@pytest.mark.parametrize(
    ("figure", "unit", "least", "cells"),
    [
        ("prefill", "t/s", {BEST: 2}, ["200", "500", "**1.80** times the best peer", "≥ 2", "**no**"]),
        ("prefill", "t/s", {LLAMA: 2}, ["200", "500", "**4.50** times llama.cpp", "≥ 2", "yes"]),
        ("decoding", "t/s", None, ["75.0", "60.0 `-rtr`", "**1.20** times the best peer", "", ""]),
        ("launch", "s", {IK: 1}, ["2.00", "1.50", "**0.50** times ik_llama.cpp", "≥ 1", "**no**"]),
    ],
)
def test_each_peer_has_its_best_flags_for_each_figure(figure, unit, least, cells):
    assert versus("work", RESULTS, figure, unit, least)[3:] == cells


def test_a_target_is_not_judged_when_its_peer_did_not_run():
    results = {Entrant(OURS, "m"): {"prefill": 9}, Entrant(IK, "m"): {}}
    assert versus("work", results, "prefill", "t/s", {IK: 1})[3:] == ["", "does not run it", "", "", ""]


@pytest.mark.parametrize(("steps", "met"), [(1.8, "yes"), (1.81, "**no**")])
def test_a_row_must_meet_all_of_its_targets(steps, met):
    assert row("work", "HTTP", "", Ratio(3, "times", least=2), Ratio(steps, "steps", most=1.8))[-1] == met


def test_the_flags_that_won_are_entered_once_for_another_model():
    assert winners(RESULTS, "n", "prefill", "decoding") == [
        (IK, "n", ""),
        (IK, "n", "-rtr"),
        (LLAMA, "n", ""),
    ]


def test_a_saved_cell_is_not_measured_again(tmp_path):
    rounds = '[{"launch": 1}, {"prefill": 5}, {"prefill": 9}, {"prefill": 6}]'
    (record := tmp_path / "figures.json").write_text(f'{{"cells": {{"plain hybrid m ": {rounds}}}}}')
    ours = Entrant(OURS, "m")
    results = Bench(tmp_path, {}, 1, record).race("plain", [ours, Entrant(IK, "m")], pytest.fail, 3)
    assert results == {ours: {"launch": 1, "prefill": 6}}
