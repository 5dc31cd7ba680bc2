"""Speaks to the Kubernetes API, with the credentials of a kubeconfig or a pod."""
