"""Scanning electron microscopy: its noise, its blur, and their removal."""
