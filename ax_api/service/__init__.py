"""The AX gRPC services and their records in Redis."""
