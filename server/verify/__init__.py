"""`isotoken verify`: recompute the replies in a file of records."""
