"""Tells keys and credentials from code. Whoever may read ConfigMaps can read what is packed."""

import re
from pathlib import PurePath

from pathspec import GitIgnoreSpec

_NAMES = GitIgnoreSpec.from_lines(
    """
    .env .env.* *.env .envrc .netrc _netrc .pgpass .pypirc .npmrc .git-credentials .htpasswd
    .vault-token .boto .s3cfg .ssh/ .gnupg/ .aws/ .azure/ .kube/ **/.docker/config.json
    **/.config/gcloud/ **/.config/gh/ **/huggingface/token **/.huggingface/token kubeconfig
    *.kubeconfig id_rsa id_dsa id_ecdsa id_ed25519 *.p12 *.pfx *.jks *.keystore *.ppk *.tfstate
    *.tfstate.backup credentials.json client_secret*.json secrets.toml kaggle.json
    """.split()  # noqa: SIM905 (a list would take 37 lines)
)
_CONTENTS = {
    "a private key": rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:[-\w:, ]*(?:\s|\\[rn])){0,9}"
    rb"[A-Za-z0-9+/]{40}",
    "a kubeconfig's key": rb"client-key-data\W+[A-Za-z0-9+/]{40}",
    "an AWS key": rb"(?i:aws_secret_access_key)\W{1,6}(?![\w/+]*EXAMPLE)[A-Za-z0-9/+]{40}\b",
    "an access token": rb"\b(?:gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{60}|glpat-[-\w]{20}"
    rb"|hf_[A-Za-z]{34}\b|xox[abp]-\d+-[-\w]{20}|AIza[-\w]{35}\b"
    rb"|sk-(?:ant|proj)-[-\w]{40}|sk-[A-Za-z0-9]{48}\b)",
}


def by_name(path: PurePath) -> str | None:
    return "credentials, by its name" if _NAMES.match_file(path.as_posix()) else None


def by_content(content: bytes) -> str | None:
    return next((kind for kind, sign in _CONTENTS.items() if re.search(sign, content)), None)
