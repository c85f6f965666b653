"""The front's live requests and its links. Nothing here knows of HTTP."""
