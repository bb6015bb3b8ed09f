"""What a module holds: its objects, a snapshot of them, and copies."""
