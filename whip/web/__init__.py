"""The local web app of `whip ui`. Each of its actions is a `Project` call."""
