"""A module's state: the objects that it holds, guards on them, and copies."""
