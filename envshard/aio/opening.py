"""Something that can be awaited and closed by hand, or used with `async with`."""

from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, Protocol, Self, TypeVar


class Closes(Protocol):
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


T = TypeVar("T", bound=Closes)


class Opening(Generic[T]):
    """Nothing happens until it is awaited or entered."""

    def __init__(self, open_: Callable[[], Awaitable[T]]) -> None:
        self._open = open_

    def __await__(self) -> Generator[Any, None, T]:
        return self._open().__await__()

    async def __aenter__(self) -> T:
        self._opened = await self._open()
        return self._opened

    async def __aexit__(self, *_: object) -> None:
        await self._opened.close()
