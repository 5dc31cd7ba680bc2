"""Where the Kubernetes API is, and the credentials for it: a kubeconfig's, or the pod's own."""

import os
import ssl
import tempfile
from pathlib import Path
from typing import Any

from envshard.errors import AuthError, Unavailable
from envshard.kube import exec_plugin
from envshard.net import proxies
from envshard.net.http import Route

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Credentials:
    """The kubeconfig or the service account, as it was read when this object was made."""

    def __init__(self, context: str | None = None) -> None:
        """By default, the kubeconfig's current context."""
        from kubernetes import client, config  # Slow to import, and only k8s:// needs it.

        self.context = context
        self._config: Any = client.Configuration()
        files, proxy_url = os.environ.get("KUBECONFIG"), None
        usual = os.path.expanduser("~/.kube/config")
        is_in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        self.in_cluster = is_in_a_pod and not (files or os.path.exists(usual))
        files = files or usual
        self._impersonation: dict[str, str] = {}
        self._plugin: tuple[dict[str, Any], dict[str, Any], Path] | None = None
        self._credential = exec_plugin.Credential()
        loaders: Any = config
        try:
            if self.in_cluster:
                loaders.load_incluster_config(self._config)
                self.namespace = _OWN_NAMESPACE.read_text().strip()
            else:
                proxy_url = self._load_files(loaders, files)
            self._tls = self._make_tls()
        except AuthError:
            raise
        except Exception as error:  # A broken file fails in many ways.
            if self.in_cluster:
                what, fix = "this pod's service account", "set automountServiceAccountToken: true"
            else:
                what, fix = f"the kubeconfig {files}", "set KUBECONFIG to your cluster's"
            raise Unavailable(f"k8s:// cannot use {what} ({error}); {fix}") from None
        try:
            self._proxy = proxies.choose(self._config.host, proxy_url)
        except ValueError as error:
            raise Unavailable(f"k8s:// cannot reach {self._config.host}: {error}") from None

    def route(self, path: str) -> Route:
        """This renews a credential that has expired, so it may run the exec plugin."""
        config = self._config
        if self._plugin and self._credential.has_expired:
            self._credential = exec_plugin.run(*self._plugin)
            self._tls = self._make_tls()
        headers = {each["key"]: each["value"].strip() for each in config.auth_settings().values()}
        if token := self._credential.token:
            headers = {"authorization": f"Bearer {token.strip()}"}
        url = config.host.rstrip("/") + path
        return Route(
            url, headers | self._impersonation, self._tls, config.tls_server_name, self._proxy
        )

    def _load_files(self, loaders: Any, files: str) -> str | None:
        """Returns the cluster's `proxy-url`."""
        documents = _read(files)
        # For kubectl the first file that sets a value wins. The library would take the last.
        named = (each.get("current-context") for each in documents.values())
        current = self.context = self.context or next(filter(None, named), None)
        if current is None:
            raise ValueError("it has no current-context" if documents else "there is no such file")
        context, _ = _named(documents, "context", current)
        user, folder = _named(documents, "user", context.get("user"))
        cluster, cluster_folder = _named(documents, "cluster", context.get("cluster"))
        self.namespace = context.get("namespace") or "default"
        self._impersonation = _impersonation(user)
        if user.get("exec"):
            # The library gets only the cluster. It would hide the plugin's prompt, and run the
            # plugin again long before the credential expires.
            if authority := cluster.get("certificate-authority"):
                cluster = cluster | {"certificate-authority": str(cluster_folder / authority)}
            contexts = [{"name": "own", "context": {"cluster": "own"}}]
            alone = {"contexts": contexts, "clusters": [{"name": "own", "cluster": cluster}]}
            loaders.load_kube_config_from_dict(alone, "own", self._config)
            self._plugin = user["exec"], cluster, folder
            self._credential = exec_plugin.run(*self._plugin)
        else:
            loaders.load_kube_config(os.pathsep.join(documents), current, self._config)
        return cluster.get("proxy-url")

    def _make_tls(self) -> ssl.SSLContext:
        config = self._config
        tls = ssl.create_default_context(cafile=config.ssl_ca_cert)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Many clusters' CAs fail the strict checks.
        if not config.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if config.cert_file:
            tls.load_cert_chain(config.cert_file, config.key_file)
        elif key := self._credential.client_key_data:
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "both.pem")
                file.write_text(f"{self._credential.client_certificate_data}\n{key}")
                tls.load_cert_chain(file)
        return tls


def _read(files: str) -> dict[str, dict[str, Any]]:
    """Each kubeconfig by its path. As for kubectl, a missing or empty file does not count."""
    import yaml

    paths = (Path(each).expanduser() for each in files.split(os.pathsep) if each)
    found = {str(path): yaml.safe_load(path.read_bytes()) for path in paths if path.exists()}
    return {path: document for path, document in found.items() if document}


def _named(
    documents: dict[str, dict[str, Any]], kind: str, name: str | None
) -> tuple[dict[str, Any], Path]:
    """The entry, and the folder of its file."""
    for path, document in documents.items():
        for entry in document.get(f"{kind}s") or []:
            if entry["name"] == name:
                return entry.get(kind) or {}, Path(path).absolute().parent
    return {}, Path()


def _impersonation(user: dict[str, Any]) -> dict[str, str]:
    groups = user.get("as-groups") or [None]
    if len(groups) > 1 or user.get("as-user-extra"):
        raise ValueError("it has several as-groups, or as-user-extra, which EnvShard cannot send")
    asked = {"User": user.get("as"), "Uid": user.get("as-uid"), "Group": groups[0]}
    return {f"Impersonate-{name}": value for name, value in asked.items() if value}
