"""Stochastic gradient Langevin dynamics, and the information that its steps accumulate."""
