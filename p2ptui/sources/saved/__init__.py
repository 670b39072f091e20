"""Saved and pasted output of other tools."""
