"""The API over HTTP: routes, guards, and the sending of replies."""
