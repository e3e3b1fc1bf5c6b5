"""Methods: how to choose a policy, and how far to follow it before the next backup."""
