"""A compiled module's builds: each is a `request`, which the `queue` runs in a subprocess, and `builds` installs."""
