"""The API as data: bodies in, replies out. Nothing here knows of HTTP."""
