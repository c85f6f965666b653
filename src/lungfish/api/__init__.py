"""The HTTP dialects, which translate to one internal request and from one stream of events."""
