"""Reading the log for people: transcripts, filters and search."""
