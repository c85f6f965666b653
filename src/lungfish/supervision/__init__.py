"""Starting, watching, restarting and rewiring the actors."""
