"""The Kubernetes operator.

`objects`, `diagnosis`, `status` and `scaling.sizing` decide, and the other modules do the I/O.
"""
