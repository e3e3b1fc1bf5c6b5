"""Models: tables, problems written as functions, and their checks."""
