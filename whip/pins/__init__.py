"""The pin model, pin files and pin creation."""
