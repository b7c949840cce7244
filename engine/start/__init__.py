"""From options to a running engine, on one rank or several."""
