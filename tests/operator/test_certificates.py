"""The oracle is openssl."""

import subprocess
from datetime import UTC, datetime, timedelta

from envshard_operator.objects import certificates

NOW = datetime.now(UTC)


def new_keys():
    return {name: text.encode() for name, text in certificates.new_keys().items()}


def is_valid(folder, ca, certificate, host, when=NOW):
    (folder / "ca").write_text(ca)
    options = "-x509_strict", "-purpose", "sslserver", "-attime", str(int(when.timestamp()))
    command = "openssl", "verify", *options, "-verify_hostname", host, "-CAfile", folder / "ca"
    return subprocess.run(command, input=certificate.encode(), capture_output=True).returncode == 0


def test_a_certificate_is_renewed_in_time_and_the_first_ca_still_vouches_for_it(tmp_path):
    keys = new_keys()
    first = files = certificates.renewed({}, keys, "team", "pong", NOW)
    for host in ("pong.team.svc", "pong-gateway", "pong-gateway.team.svc.cluster.local"):
        assert is_valid(tmp_path, *first.values(), host)
    assert not is_valid(tmp_path, *first.values(), "ping.team.svc")
    assert certificates.renewed(first, keys, "team", "pong", NOW + timedelta(59)) == first
    for days in (61, 2500):
        when = NOW + timedelta(days)
        before, files = files, certificates.renewed(files, keys, "team", "pong", when)
        assert (files["ca.crt"] == before["ca.crt"]) == (days == 61)
        for ca in (first["ca.crt"], files["ca.crt"]):
            assert is_valid(tmp_path, ca, files["tls.crt"], "pong.team.svc", when + timedelta(80))


def test_new_keys_get_new_certificates(tmp_path):
    first = certificates.renewed({"tls.crt": "damaged"}, new_keys(), "team", "pong", NOW)
    second = certificates.renewed(first, new_keys(), "team", "pong", NOW)
    assert is_valid(tmp_path, *second.values(), "pong.team.svc")
    assert not is_valid(tmp_path, first["ca.crt"], second["tls.crt"], "pong.team.svc")
