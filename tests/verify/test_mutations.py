"""A small sample of benchmarks/mutations.py."""

import mutations
import pytest


@pytest.mark.parametrize("subject", list(mutations.detectors(5)), ids=lambda each: f"{each.precision} {each.name}")
def test_the_faults_that_matter_in_a_detector_are_rejected(subject):
    tally = mutations.Tally()
    tally.measure(subject)
    assert tally.correct == {"accepted": 1}
    assert tally.rows["all"]["different"] == tally.rows["all"]["matter"] >= 3
