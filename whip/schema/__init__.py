"""Value types and validation of plain data against them. Pure."""
