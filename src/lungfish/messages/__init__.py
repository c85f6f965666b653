"""What the actors say to each other: one module per link, and the values that several links carry."""
