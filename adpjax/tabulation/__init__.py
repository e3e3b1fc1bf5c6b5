"""From the rules of a `Problem` to a table."""
