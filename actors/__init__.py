"""One thin module per process: receive, call the library, send."""
