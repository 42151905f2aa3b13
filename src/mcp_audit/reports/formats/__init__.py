"""One module for each format, named after it.

Each defines `render_report(report) -> str`, and `SUFFIXES`: the file name suffixes that select the format.
"""
