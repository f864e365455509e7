"""Objects in an S3 store. Only `store` needs the extra `s3`, and it is imported on first use."""
