"""What the LLM trainers' adapters share."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

from envshard import InvalidAction
from envshard.adapters.chat import Chat
from envshard.adapters.content import to_text
from tests.support.compare import assert_same


@pytest.fixture
def chat(pool):
    return lambda **fields: Chat(replace(pool.env_info, **fields), {"seed": 0})


@pytest.mark.parametrize(
    ("observation", "text"),
    [
        (None, ""),
        ([{"role": "user", "content": "a"}, {"role": "user", "content": "b"}], "a\n\nb"),
        ({"text": "a", "metadata": 1}, '{"text": "a", "metadata": 1}'),
        ({"board": np.eye(1), "turn": np.int64(2)}, '{"board": [[1.0]], "turn": 2}'),
        (np.arange(2), "[0, 1]"),
        ({"tool_name": "t", "result": {"content": [{"text": "5"}]}, "error": None}, "5"),
    ],
)
def test_any_observation_has_a_text(observation, text):
    assert to_text(observation) == text


def test_the_last_json_of_an_output_is_the_action_of_a_numeric_space(chat):
    assert_same(chat().actions("Not 0, so I push: 1."), [np.int64(1)])
    nested = chat(action_space=spaces.Dict(a=spaces.Box(0, 1, (2,))))
    assert_same(nested.action('{"a": [0.5, 1]}'), {"a": np.array([0.5, 1], np.float32)})
    for text in ("left", "2", "0.5", "[1]", "1" * 30):
        with pytest.raises(InvalidAction, match=r"Discrete\(2\)"):
            chat().action(text)


def test_an_openenv_action_with_one_text_field_takes_the_output_as_it_is(chat):
    def with_field(kind):
        schema = {"properties": {"move": {"type": kind}}, "required": ["move"]}
        return chat(
            details={"openenv": {"schema": {"action": schema}}}, action_space=spaces.Space()
        )

    assert with_field("string").action("[3]") == {"move": "[3]"}
    assert with_field("integer").action('I say {"move": 3}') == {"move": 3}


def test_a_team_is_paid_its_sum_and_a_game_in_turns_its_first_player(chat):
    team, turns = chat(), chat()
    turns.opening("", {"player": 1})
    assert [each.add_reward({0: 2, 1: -1}) for each in (team, turns)] == [1, -1]
