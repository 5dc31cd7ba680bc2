import pytest

from tests.stored.cases import assert_goes_on, stored


@pytest.mark.parametrize(("name", "files"), stored("libraries"))
def test_a_checkpoint_of_an_earlier_release_goes_on_as_its_original_did(name, files):
    assert_goes_on("libraries", name, files)
