"""Criteria: what is maximised, and how a run proves that it is done."""
