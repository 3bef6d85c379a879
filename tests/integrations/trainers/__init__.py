"""Tests of `prepare`, and the small training runs that they share."""
