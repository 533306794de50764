import pytest

from tests.generation.inputs import save_policy, write_prompts


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    save_policy(folder / "policy")
    write_prompts(folder / "prompts.jsonl")
    return folder
