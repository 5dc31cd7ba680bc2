"""Tells keys and credentials from code. Whoever may read ConfigMaps can read what is packed."""

import re
from pathlib import PurePath

from pathspec import GitIgnoreSpec

_NAMES = GitIgnoreSpec.from_lines(
    """
    *.env kubeconfig !*.env/ !kubeconfig/ .env .env[-._~]* !.env.example !.env.sample !.env.template
    .envrc .netrc _netrc .pgpass .pypirc .npmrc .git-credentials .htpasswd .*_history .vault-token
    .boto .s3cfg rclone.conf **/.dvc/config.local .ssh/ .gnupg/ .aws/ .azure/ .kube/
    **/.docker/config.json **/.config/gcloud/ **/.config/gh/ **/huggingface/token
    **/.huggingface/token *.kubeconfig kubeconfig.y*ml id_rsa id_dsa id_ecdsa id_ed25519 *.p12 *.pfx
    *.jks *.keystore *.ppk *.tfstate *.tfstate.backup *.tfvars credentials.json client_secret*.json
    .secrets secrets.toml secrets.y*ml secrets.json kaggle.json
    """.split()  # noqa: SIM905 (a list would take 50 lines)
)
_START = rb"(?:\b|(?<=\\n))"  # A notebook writes a line break as an escape.
_CONTENTS = {
    "a private key": rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.{0,200}?)[A-Za-z0-9+/]{40}",
    # "-----BEGIN ", and the start of PRIVATE, RSA PRIVATE, EC PRIVATE or OPENSSH.
    "a private key in base64": rb"LS0tLS1CRUdJTiB(?:QUklW|SU0EgUFJJ|FQyBQUklW|PUEVOU1NI)\w{20}",
    "a kubeconfig's key": rb"client-key-data\W+[A-Za-z0-9+/]{40}",
    "an AWS key": rb"(?i:secret[_ ]?(?:access[_ ]?)?key\W{1,30}(?:value\W{1,6})?"
    rb"|\bA[KS]IA[A-Z0-9]{16}\W{1,3})[A-Za-z0-9/+]{40}\b",
    "an Azure key": rb"AccountKey=[A-Za-z0-9+/]{86}==",
    "an index's password": rb"index-url[ =]+https?://[^\s/:@]+:[^\s/@$]+@",
    "an access token": _START + rb"(?:gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{60}|glpat-[-\w]{20}"
    rb"|hf_[A-Za-z]{34}\b|(?:xox[abp]|xapp)-\d+-[-\w]{20}|AIza[-\w]{35}\b|GOCSPX-[-\w]{28}"
    rb"|ya29\.[-\w]{50}|1//0[-\w]{40}|sk-(?:ant|proj|svcacct|admin|or)-[-\w]{40}"
    rb"|sk-[A-Za-z0-9]{48}\b)",
}
_PLACEHOLDER = re.compile(rb"EXAMPLE|x{8}|X{8}")


def by_name(path: PurePath) -> str | None:
    return "credentials, by its name" if _NAMES.match_file(path.as_posix()) else None


def by_content(content: bytes) -> str | None:
    text = content.replace(b"\0", b"")  # Without its NUL bytes, UTF-16 text matches too.
    for kind, sign in _CONTENTS.items():
        if any(not _PLACEHOLDER.search(found[0]) for found in re.finditer(sign, text)):
            return kind
    return None
