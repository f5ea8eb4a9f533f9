"""Measures ops and whole models. Only results that have been verified are timed."""

FORMAT = 1  # of the JSON reports
