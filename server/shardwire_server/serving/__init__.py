"""What gRPC and the lane share: the fetch pipeline, admission, auth, metrics and logs."""
