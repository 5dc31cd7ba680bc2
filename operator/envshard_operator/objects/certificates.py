"""A set's own CA, and the certificate that its shards and its gateway share.

The two keys are made once, and lie in a Secret. Certificates are public, so they lie in a
ConfigMap, where they can be renewed with no right to change Secrets.
"""

from datetime import datetime, timedelta
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from envshard_operator import names

LIFETIMES = {"ca.crt": timedelta(days=3650), "tls.crt": timedelta(days=90)}
"""A certificate is renewed when a third of its lifetime is left."""

_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM
_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)

Files = dict[str, str]


def new_keys() -> Files:
    form = _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return {
        name: ec.generate_private_key(ec.SECP256R1()).private_bytes(*form).decode()
        for name in ("ca.key", "tls.key")
    }


def server_name(namespace: str, name: str) -> str:
    """The name that clients and gateways demand of a certificate, at any shard's address."""
    return f"{name}.{namespace}.svc"


def renewed(
    present: Files, keys: dict[str, bytes], namespace: str, name: str, now: datetime
) -> Files:
    """The certificates of `present` that are still good, and new ones in place of the others."""
    ca_key, key = (serialization.load_pem_private_key(keys[n], None) for n in ("ca.key", "tls.key"))
    hosts = []
    for service in (name, names.gateway_name(name)):
        whole = server_name(namespace, service)
        hosts += [whole, f"{whole}.cluster.local", f"{service}.{namespace}", service]
    files = {}
    for file, subject_key, own_hosts in (("ca.crt", ca_key, []), ("tls.crt", key, hosts)):
        if _is_good(text := present.get(file, ""), subject_key, now + LIFETIMES[file] / 3):
            files[file] = text
        else:
            files[file] = _issue(subject_key, ca_key, own_hosts, now, now + LIFETIMES[file])
    return files


def has_name(certificate: bytes, host: str) -> bool:
    try:
        extensions = x509.load_pem_x509_certificate(certificate).extensions
        found = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return False
    wanted = {host, f"*.{host.partition('.')[2]}"}
    return not wanted.isdisjoint(found.get_values_for_type(x509.DNSName))


def _is_good(text: str, key: Any, until: datetime) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(text.encode())
    except ValueError:
        return False
    return bool(
        certificate.public_key() == key.public_key() and certificate.not_valid_after_utc > until
    )


def _issue(key: Any, ca_key: Any, hosts: list[str], now: datetime, until: datetime) -> str:
    """With no `hosts`, this issues the CA's own certificate."""
    ca_id = x509.SubjectKeyIdentifier.from_public_key(ca_key.public_key())
    issuer = _named(f"EnvShard CA {ca_id.digest.hex()[:16]}")
    builder = x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=_named("EnvShard set") if hosts else issuer,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=(now - _CLOCK_SKEW).replace(tzinfo=None),
        not_valid_after=until.replace(tzinfo=None),
    )
    builder = builder.add_extension(x509.BasicConstraints(not hosts, None if hosts else 0), True)
    if hosts:
        others: list[x509.ExtensionType] = [
            x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(ca_id),
            x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]),
            x509.SubjectAlternativeName(map(x509.DNSName, hosts)),
        ]
    else:
        others = [ca_id, x509.KeyUsage(**dict.fromkeys(_USES, False) | {"key_cert_sign": True})]
    for extension in others:
        builder = builder.add_extension(extension, isinstance(extension, x509.KeyUsage))
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(_PEM).decode()


def _named(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
