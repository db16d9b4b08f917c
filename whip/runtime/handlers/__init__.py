"""Effect handlers for live runs and rehearsals."""
