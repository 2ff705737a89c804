"""What every other folder may use: torch's private names, locks, call sites and units."""

VERSION = "0.1.0"
