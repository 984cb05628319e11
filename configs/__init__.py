"""Training recipes, as ml-collections files, and the parts that they share."""
