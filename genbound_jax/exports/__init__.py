"""Keeping and showing reports: the results file, tables for the terminal, the page and exports."""
