"""Our trainer against TRL on the same work: `make bench-speed`. See docs/speed.md."""
