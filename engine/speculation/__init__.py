"""Guessing tokens ahead, which changes only how soon a reply comes."""
