"""Products whose weights are quantised, or are those of many experts, or both."""
