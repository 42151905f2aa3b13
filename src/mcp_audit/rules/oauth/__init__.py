"""OAuth logins: discovery, authorization and token requests, and the use of the issued tokens."""
