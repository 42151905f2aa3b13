"""One module for each command. It defines `command`."""
