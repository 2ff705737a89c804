"""`audit()` and its reports."""
