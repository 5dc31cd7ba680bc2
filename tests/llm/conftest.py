"""These tests need TRL, verl and skyrl-gym, which `make test-trainers` installs."""

import os
import sys

from tests.support.shards import ROOT

sys.path.insert(0, str(ROOT / "examples"))
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
