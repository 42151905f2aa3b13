"""One module per fault kind. Each defines a Fault subclass: the fields are its keys, and the docstring its help."""
