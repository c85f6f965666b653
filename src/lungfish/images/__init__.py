"""Images up to the tower: whether a model sees, what tokens an image takes, and from a file to pixels."""
