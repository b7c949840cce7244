"""Between the server and its engine's process."""
