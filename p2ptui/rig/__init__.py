"""One machine under test."""
