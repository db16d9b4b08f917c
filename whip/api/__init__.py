"""The Python API: the `Project` facade and the services that implement its methods."""
