"""The routes of an OpenTinker game server."""

from time import monotonic
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from envpod.api.episodes import Entry, Episodes
from envpod.api.jobs import Job, Jobs
from envpod.api.siblings import ROUND_OVER_PATH, Siblings
from envpod.api.values import respond

Id = Annotated[str, Field(max_length=1024)]

# OpenTinker's client sets these keys itself.
_RESERVED_INFO = ("observation", "reward", "step", "cumulative_reward")


class Game(BaseModel):
    instance_id: Id = "default"
    job_id: Id = "default"

    @property
    def name(self) -> tuple[str, str]:
        """A tuple, so that it equals no episode id of another protocol."""
        return "opentinker", self.instance_id


class NewGame(Game):
    """Every other field is a keyword of the game's `reset`."""

    model_config = ConfigDict(extra="allow")


class Move(Game):
    action: str = ""


def routes(episodes: Episodes, siblings: Siblings | None) -> APIRouter:
    router, jobs = APIRouter(tags=["OpenTinker"]), Jobs()

    def is_abandoned(entry: Entry) -> bool:
        return entry.label in jobs and entry.touched < jobs[entry.label].step_began

    @router.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "healthy"}

    @router.post("/reset")
    async def reset(game: NewGame | None = None) -> Response:
        game = game or NewGame()
        options = dict(game.model_extra or {})
        is_seed = type(options.get("seed")) is int and options["seed"] >= 0
        seed = options.pop("seed") if is_seed else None
        episode = await episodes.start(
            game.name, seed, options or None, label=game.job_id, make_room=is_abandoned
        )
        jobs.use(game.job_id).record_reset(game.instance_id)
        info, text = episode.info, episode.observation
        if "initial_user_message" in info:
            first = info["initial_user_message"]
            text = f"{first}\n\n{text}" if text else first
        state = {"game_state": info["game_state"]} if "game_state" in info else {}
        return respond(
            {"observation": text, "system_prompt": info.get("system_prompt", ""), **state}
        )

    @router.post("/step")
    async def step(move: Move) -> Response:
        observation, reward, terminated, truncated, info = await episodes.step(
            move.name, move.action
        )
        done = bool(terminated or truncated)
        jobs.use(move.job_id).record_step(
            move.instance_id, reward if isinstance(reward, float) else 0.0, done
        )
        info = {key: value for key, value in info.items() if key not in _RESERVED_INFO}
        return respond({"observation": observation, "reward": reward, "done": done, "info": info})

    @router.post("/finalize")
    async def finalize(game: Game | None = None) -> Response:
        game = game or Game()
        if await episodes.end(game.name):
            return respond({"message": f"ended the game {game.instance_id}"})
        return respond({"message": f"there is no game {game.instance_id}", "status": "ignored"})

    def figures(job_id: str, *, step: bool, cumulative: bool) -> Response:
        job = jobs.use(job_id)
        found: dict[str, Any] = job.step_figures() if step else {}
        return respond({**found, **(job.cumulative if cumulative else {}), "job_id": job_id})

    @router.get("/stats")
    async def all_stats(job_id: Id = "default") -> Response:
        return figures(job_id, step=True, cumulative=True)

    @router.get("/stats/step")
    async def step_stats(job_id: Id = "default") -> Response:
        return figures(job_id, step=True, cumulative=False)

    @router.get("/stats/cumulative")
    async def cumulative_stats(job_id: Id = "default") -> Response:
        return figures(job_id, step=False, cumulative=True)

    @router.post("/stats/reset")
    async def next_step(job_id: Id = "default") -> Response:
        job = jobs.use(job_id)
        cleared = job.next_step()
        await episodes.reclaim(is_abandoned)  # For resets that are waiting already.
        if siblings:
            await siblings.end_round(job_id)
        reply = {"step": job.step, "incomplete_cleared": cleared, "job_id": job_id}
        return respond({**reply, "message": f"began step {job.step}"})

    @router.post(ROUND_OVER_PATH, include_in_schema=False)
    async def round_over(job_id: Id) -> None:
        jobs.use(job_id).step_began = monotonic()
        await episodes.reclaim(is_abandoned)

    @router.post("/stats/reset_all")
    async def reset_all(job_id: Id | None = None) -> Response:
        if job_id is None:
            count = len(jobs)
            jobs.clear()
            return respond({"message": "deleted all jobs", "jobs_cleared": count})
        jobs.use(job_id)
        jobs[job_id] = Job()
        return respond({"message": "zeroed the job", "job_id": job_id})

    @router.get("/stats/jobs")
    async def list_jobs() -> Response:
        return respond({"jobs": list(jobs), "count": len(jobs)})

    @router.delete("/stats/job/{job_id}")
    async def delete_job(job_id: str) -> Response:
        if jobs.pop(job_id, None) is None:
            return respond({"detail": f"there is no job {job_id}"}, 404)
        return respond({"message": "deleted the job", "job_id": job_id})

    return router
