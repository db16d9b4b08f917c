"""The database interface and its SQLite and PostgreSQL implementations."""
