"""Evaluators: ways to solve the linear system of one policy."""
