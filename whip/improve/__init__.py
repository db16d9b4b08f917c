"""Campaigns, which search for a better version of a program."""
