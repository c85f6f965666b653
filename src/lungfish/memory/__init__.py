"""What memory there is, what a request needs, and who holds it."""
