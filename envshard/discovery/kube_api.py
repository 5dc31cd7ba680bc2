"""Reads from the Kubernetes API, with a kubeconfig's or the pod's own credentials."""

import json
import os
import ssl
import threading
from http import HTTPStatus
from pathlib import Path
from typing import Any

from envshard.errors import AuthError, Unavailable
from envshard.net.http import Route, StatusError


class KubernetesApi:
    def __init__(self) -> None:
        from kubernetes import client, config  # Slow to import, and only k8s:// needs it.

        self._config: Any = client.Configuration()
        self._refreshing = threading.Lock()
        files = os.environ.get("KUBECONFIG")
        self.in_cluster = not files and "KUBERNETES_SERVICE_HOST" in os.environ
        files = files or str(Path("~/.kube/config").expanduser())
        loaders: Any = config
        try:
            if self.in_cluster:
                loaders.load_incluster_config(self._config)
            else:
                loaders.load_kube_config(files, client_configuration=self._config)
            self._tls = self._make_tls()
        except Exception as error:  # A broken file fails in many ways.
            if self.in_cluster:
                what, fix = "this pod's service account", "set automountServiceAccountToken: true"
            else:
                what, fix = f"the kubeconfig {files}", "set KUBECONFIG to your cluster's"
            raise Unavailable(f"k8s:// cannot use {what} ({error}); {fix}") from None

    def route(self, path: str = "") -> Route:
        config = self._config
        with self._refreshing:  # Short-lived tokens are renewed here.
            headers = {each["key"]: each["value"] for each in config.auth_settings().values()}
        url = config.host.rstrip("/") + path
        return Route(url, headers, self._tls, config.tls_server_name, config.proxy)

    def get(self, path: str, permission: str, fix: str) -> Any:
        """None if there is no such object."""
        try:
            return json.loads(self.route().get(path))
        except StatusError as error:
            check_permission(error, permission, fix)
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def _make_tls(self) -> ssl.SSLContext:
        config = self._config
        tls = ssl.create_default_context(cafile=config.ssl_ca_cert)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Many clusters' authorities predate it.
        if not config.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if config.cert_file:
            tls.load_cert_chain(config.cert_file, config.key_file)
        return tls


def check_permission(error: StatusError, permission: str, fix: str) -> None:
    if error.status == HTTPStatus.UNAUTHORIZED:
        raise AuthError("Kubernetes refused your credentials; log in to the cluster again")
    if error.status == HTTPStatus.FORBIDDEN:
        raise AuthError(f"Kubernetes does not let you {permission}; {fix}")
