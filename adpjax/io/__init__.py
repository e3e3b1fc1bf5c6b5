"""Files, and the models of other libraries, in and out."""
