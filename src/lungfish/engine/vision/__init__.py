"""Images in a runner: the tower that makes their features, and where those go in a sequence."""
