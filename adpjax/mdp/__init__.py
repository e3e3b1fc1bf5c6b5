"""Finite Markov decision processes and Markov chains, and the ways to store them."""
