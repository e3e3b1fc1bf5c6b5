"""Using several devices: for the states of one model, or for the lanes of a sweep."""
