"""Finite learning problems, solved by enumeration."""
