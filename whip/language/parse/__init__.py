"""A recursive-descent parser. Each parser class extends the previous one with a part of the grammar."""
