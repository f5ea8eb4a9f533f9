"""Measures ops and whole models. Only results that have been verified are timed."""
