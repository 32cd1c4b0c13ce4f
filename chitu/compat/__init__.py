"""Other engines' flags, and what each means here. It knows settings only by their names."""
