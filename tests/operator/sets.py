"""Sets as the API server hands them out: with the CRD's defaults."""

from pathlib import Path

import yaml

from envshard_operator.objects.pods import Defaults

ROOT = Path(__file__).parents[2]
_CRD = yaml.safe_load((ROOT / "charts/envshard/files/crd.yaml").read_text())
SCHEMA = _CRD["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
DEFAULTS = Defaults("localhost/default:1")
SECRET = {"metadata": {"name": "pong-token", "uid": "secret-uid"}, "data": {"token": "c2VjcmV0"}}


def _with_defaults(value, schema):
    filled = dict(value)
    for name, field in schema["properties"].items():
        if "default" in field:
            filled.setdefault(name, field["default"])
        if name in filled and "properties" in field:
            filled[name] = _with_defaults(filled[name], field)
    return filled


def shard_set(**spec):
    metadata = {"name": "pong", "namespace": "team", "uid": "set-uid", "generation": 1}
    spec = {"shards": 2, "env": {"id": "Pong-v0"}, **spec}
    return _with_defaults({"metadata": metadata, "spec": spec}, SCHEMA)
