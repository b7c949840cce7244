"""`isotoken batch`: answer a file of requests, with an output that depends on nothing else."""
