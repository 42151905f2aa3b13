"""The report model (model.py), its construction from an audit (build.py), and its output formats (formats/)."""
