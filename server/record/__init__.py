"""`--record`: the format of a record, and the file that records go to."""
