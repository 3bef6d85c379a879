"""Elementwise addition."""
