"""Starting, watching, restarting and rewiring the actors, on this machine and on workers."""
