"""Formats results for the terminal and as HTML, Markdown and JUnit XML."""
