"""Verified transfers, run in a disposable worker process."""
