"""Problems written as functions: their spaces, shocks and simulation."""
