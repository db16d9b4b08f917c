"""Executes tools, commands and judges on a Dask cluster."""
