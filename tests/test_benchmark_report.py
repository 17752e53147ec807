from benchmarks.report import regressions


def run(ours, peer, work="plain"):
    times = {"fastguide": ours, "eager": peer}
    return {"rows": [{"work": work, "case": "a", "candidate": name, "wall_us": us} for name, us in times.items()]}


def test_a_slower_machine_is_no_regression_but_a_smaller_ratio_is():
    assert regressions(run(10, 40), run(30, 120), 0.2) == []
    assert regressions(run(10, 40), run(10, 20), 0.2) == ["plain: the ratio to eager fell by 50%"]
    assert regressions(run(10, 40), run(10, 40, "learned"), 0.2) == ["the two runs have no rows in common"]
