"""Paddock's gRPC protocols. The build generates `inference_pb2`, `worker_pb2` and their stubs."""
