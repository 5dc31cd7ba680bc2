"""One verl rollout's tokens, masks and images, kept as verl's own tool loop keeps them."""

import time
import uuid
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

from envshard.adapters.content import images_in
from envshard.adapters.libraries.base import Message


class Rollout:
    def __init__(self, loop: Any, sampling_params: dict[str, Any]) -> None:
        """`loop` is the agent loop."""
        self.turns = 0
        self._loop, self._sampling_params = loop, sampling_params
        self._id, self._limit = uuid.uuid4().hex, loop.rollout_config.response_length
        self._messages: list[Message] = []
        self._tokens: list[int] = []
        self._mask: list[int] = []
        self._log_probs: list[float] | None = None
        self._images: list[Any] = []
        self._rewards: list[float] = []
        self._routed_experts: Any = None
        self._extra_fields: dict[str, Any] = {}
        self._metrics: dict[str, float] = {"generate_sequences": 0.0, "tool_calls": 0.0}

    async def begin(self, messages: list[Message]) -> None:
        self._messages = messages
        if self._has_images(messages):  # verl reads the images, since it also scales them.
            self._images = (await self._loop.process_multi_modal_info(messages))["images"]
        given = {"images": self._images} if self._images else {}
        self._tokens = await self._loop.ct_build_initial_tokens(messages, **given)

    async def generate(self) -> str | None:
        """The model's next reply. None if it passes the limit, and so must not reach the env."""
        began, given = time.monotonic(), {"image_data": [*self._images]} if self._images else {}
        if self._images:
            given["mm_processor_kwargs"] = self._loop.mm_processor_kwargs
        output = await self._loop.server_manager.generate(
            request_id=self._id,
            prompt_ids=self._tokens,
            sampling_params=self._sampling_params,
            **given,
        )
        self._metrics["generate_sequences"] += time.monotonic() - began
        self._note_generation(output)
        new_log_probs = output.log_probs or None
        log_probs = self._log_probs or ([] if new_log_probs else None)
        merged, self._mask, self._log_probs = await self._loop.ct_merge_assistant_token(
            self._tokens, output.token_ids, self._mask, log_probs, new_log_probs
        )
        self._tokens, self.turns = merged.token_ids, self.turns + 1
        text: str = self._loop.tokenizer.decode(output.token_ids, skip_special_tokens=True)
        self._messages = [*self._messages, {"role": "assistant", "content": text}]
        return None if len(self._mask) > self._limit else text

    def note_turn(self, seconds: float, reward: float) -> None:
        self._metrics["tool_calls"] += seconds
        self._rewards.append(reward)

    async def add(self, replies: list[Message]) -> bool:
        """Returns False, and adds nothing, if the replies leave the model no room to answer."""
        has_images, messages = self._has_images(replies), self._messages + replies
        merged, mask, log_probs = await self._loop.ct_merge_context_msg(
            self._messages, messages, self._tokens, self._mask, self._log_probs
        )
        if len(mask) >= self._limit:
            return False
        self._messages, self._tokens = messages, merged.token_ids
        self._mask, self._log_probs = mask, log_probs
        if has_images:
            self._images += (image for each in replies for image in images_in(each["content"]))
        return True

    def output(self, reward: float, losses: dict[str, int]) -> AgentLoopOutput:
        start = len(self._tokens) - len(self._mask)
        limit, experts = self._limit, self._routed_experts
        logged = {"turn_scores": self._rewards, "tool_rewards": [], "reward_extra_info": losses}
        return AgentLoopOutput(
            prompt_ids=self._tokens[:start],
            response_ids=self._tokens[start:][:limit],
            response_mask=self._mask[:limit],
            response_logprobs=self._log_probs and self._log_probs[:limit],
            routed_experts=None if experts is None else experts[: start + limit],
            multi_modal_data={"images": self._images} if self._images else {},
            mm_processor_kwargs=dict(self._loop.mm_processor_kwargs or {}),
            reward_score=reward,
            num_turns=2 * self.turns,
            metrics=self._metrics,
            extra_fields=self._extra_fields | logged,
        )

    def _has_images(self, messages: list[Message]) -> bool:
        found = any(images_in(each["content"] or "") for each in messages)
        if found and self._loop.processor is None:
            raise ValueError("the env shows an image, which this model has no processor for")
        return found

    def _note_generation(self, output: Any) -> None:
        """An extra field keeps its first value, except for counts and `max_global_steps`."""
        if output.routed_experts is not None:
            self._routed_experts = output.routed_experts
        if output.num_preempted is not None:
            self._metrics["num_preempted"] = (
                self._metrics.get("num_preempted", 0) + output.num_preempted
            )
        for key, value in output.extra_fields.items():
            if key.startswith("spec_num_"):
                self._extra_fields[key] = self._extra_fields.get(key, 0) + int(value)
            elif key not in self._extra_fields or (key == "max_global_steps" and value):
                self._extra_fields[key] = value
