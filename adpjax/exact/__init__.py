"""Solvers for models whose states can be enumerated."""
