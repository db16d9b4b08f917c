"""The HTML report, which is one self-contained page."""
