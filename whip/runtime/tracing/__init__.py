"""OpenTelemetry spans for runs and effects."""
