"""From a schema, a regex or a grammar to the masks of allowed tokens."""
