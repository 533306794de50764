"""`surefoot replay`: take a run's steps again in a temporary folder, and compare them with its record."""
