"""The sensors and the nightly schedule, which keep every recipe up to date while the daemon runs."""
