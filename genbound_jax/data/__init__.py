"""Readers of the data that users bring: labelled samples, CSV tables and captioned images."""
