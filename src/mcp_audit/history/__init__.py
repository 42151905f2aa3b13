"""Queries on saved traffic."""
