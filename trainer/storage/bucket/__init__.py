"""A run folder in S3, GCS or Azure. Each rank works in a local folder, and rank 0's is mirrored in the bucket."""
