"""Measures of quality, and the figures of the report."""
