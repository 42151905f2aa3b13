"""Transport adapters. Each moves the bytes of one kind of connection and reports them to the relay."""
