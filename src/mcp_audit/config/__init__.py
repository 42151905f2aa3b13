"""Settings, as plain data, and the reader of the settings file."""
