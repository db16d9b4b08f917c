"""The interface between the runtime and a front end, and the part of an executor that all front ends share. Pure."""
