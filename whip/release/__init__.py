"""Approval, release and rollback of versions."""
