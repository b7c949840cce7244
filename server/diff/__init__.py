"""`isotoken diff`: what another model or setup would change in a file of records."""
