"""A user's iterable data set: read in one process, merged over a rank's workers, and dealt out to steps."""
