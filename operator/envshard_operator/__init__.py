"""The Kubernetes operator. `manifests` and `status` decide; the other modules do the I/O."""
