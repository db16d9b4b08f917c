"""Events, run state and identifiers, shared by every front end. Pure."""
