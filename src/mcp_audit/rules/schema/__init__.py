"""Rules for message schemas, and for the JSON Schemas that messages contain."""
