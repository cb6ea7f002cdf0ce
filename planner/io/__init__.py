"""Files: tables in, plans in and out."""
