"""The observation types, which are the only input of an audit, and their codec."""
