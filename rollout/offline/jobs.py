"""Check every row before anything is generated, and keep the good ones on disk as token ids."""

import hashlib
import sys
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from rollout.data.prompts import split_row
from rollout.data.rewards import AnswerReward, Reward
from rollout.errors import InvalidInput, printable
from rollout.offline.options import RunOptions
from rollout.offline.reader import Entry, read_entries
from rollout.offline.samplers import Sampler


class Job(msgspec.Struct):
    index: int
    prompt: list[int]
    data: dict[str, Any]


class Jobs:
    """The valid rows of the input, spooled to a file so that memory stays small."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.rows = self.invalid = 0
        self._digest = hashlib.sha256()
        self._spool = spool

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    async def read(self, options: RunOptions, sampler: Sampler, reward: Reward | None) -> None:
        for entry in read_entries(options.input, options.prompt_key, options.encoding):
            try:
                line = msgspec.json.encode(await _job(self.rows, entry, options, sampler, reward))
                self._digest.update(line)
                self._spool.write(line + b"\n")
            except InvalidInput as error:
                where = f"row {self.rows}" + (f" (line {entry.line})" if entry.line else "")
                print(printable(f"{where}: {error}"), file=sys.stderr)
                self.invalid += 1
            self.rows += 1
        if self.invalid and (not options.skip_invalid or self.invalid == self.rows):
            hint = "" if self.invalid == self.rows else ": fix them, or pass --skip-invalid"
            raise InvalidInput(f"{self.invalid} of {self.rows} rows are invalid{hint}")
        if not self.rows:
            raise InvalidInput(f"{options.input} holds no rows")

    def __iter__(self) -> Iterator[Job]:
        self._spool.seek(0)
        return map(msgspec.json.Decoder(Job).decode, self._spool)


async def _job(
    index: int, entry: Entry, options: RunOptions, sampler: Sampler, reward: Reward | None
) -> Job:
    if entry.problem:
        raise InvalidInput(entry.problem)
    try:
        msgspec.json.encode(entry.value)
    except UnicodeError:
        raise InvalidInput("it is not valid UTF-8: pass --encoding, such as cp1252") from None
    except (TypeError, RecursionError) as error:
        raise InvalidInput(f"it cannot be written as JSON: {error}") from None
    prompt, data = split_row(entry.value, options.prompt_key)
    if isinstance(reward, AnswerReward):
        reward.expected(data)
    ids = await sampler.encode(prompt)
    served = sampler.served
    if not ids:
        raise InvalidInput("the prompt has no tokens")
    if min(ids) < 0 or max(ids) >= served.vocab_size:
        raise InvalidInput(f"token ids must be from 0 to {served.vocab_size - 1}")
    if len(ids) + max(options.max_new_tokens, 1) > served.token_limit:
        raise InvalidInput(
            f"the prompt is too long: its {len(ids)} tokens and --max-new-tokens "
            f"{options.max_new_tokens} exceed the limit of {served.token_limit}"
        )
    return Job(index, ids, data)
