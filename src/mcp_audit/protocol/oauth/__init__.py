"""Tracks OAuth logins: discovery, registration, authorization, token requests, and the use of each token."""
