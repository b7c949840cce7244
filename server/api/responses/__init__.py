"""`POST /v1/responses`, which keeps no state: each request brings its whole conversation."""
