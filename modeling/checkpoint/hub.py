"""A hub repository's files at one commit, from the cache wherever it has them."""

import contextlib
import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name
from pydantic import SecretStr

TIMEOUT_SECONDS = 10.0
_DOWNLOADS_AT_ONCE = 8

log = logging.getLogger("stillup")


@dataclass(frozen=True)
class Repository:
    name: str
    download_dir: str | None
    token: SecretStr | None

    def snapshot(self, commit: str) -> Path:
        """Where the cache keeps that commit's files. The folder is named after the commit."""
        return self._folder / "snapshots" / commit

    def fetch(
        self, revision: str, patterns: list[str], suffices: Callable[[Path], bool], latest: bool
    ) -> Path:
        """Download the files that match and are missing. Returns their snapshot.

        If the hub doesn't answer, `suffices` says whether the cached snapshot will do.
        `latest` takes the branch as it is now, and not as this process first found it.
        """
        resolve = _resolve.__wrapped__ if latest else _resolve
        commit, files, failure = resolve(self, revision)
        snapshot = self.snapshot(commit)
        if failure and not suffices(snapshot):
            _resolve.cache_clear()  # so that another attempt asks the hub again
            raise failure
        wanted = [file for file in files if any(fnmatchcase(file, p) for p in patterns)]
        missing = [file for file in wanted if not (snapshot / file).exists()]
        download = functools.partial(
            hf_hub_download, self.name, revision=commit, cache_dir=self._cache, token=self.secret
        )
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as downloads:
            list(downloads.map(download, missing))
        if commit not in (revision, self.cached_commit(revision)):
            self._remember(revision, commit)
        return snapshot

    def cached_commit(self, revision: str) -> str | None:
        ref = self._folder / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        return commit if commit and self.snapshot(commit).is_dir() else None

    @property
    def secret(self) -> str | None:
        return self.token.get_secret_value() if self.token else None

    @property
    def _cache(self) -> Path:
        return Path(self.download_dir or constants.HF_HUB_CACHE).expanduser().absolute()

    @property
    def _folder(self) -> Path:
        return self._cache / repo_folder_name(repo_id=self.name, repo_type="model")

    def _remember(self, revision: str, commit: str) -> None:
        """A download by commit leaves no record of its branch, which a start with no hub needs."""
        ref = self._folder / "refs" / revision
        with contextlib.suppress(OSError):  # a shared cache may be read-only
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)


class _Listing(NamedTuple):
    commit: str
    files: tuple[str, ...] = ()
    failure: Exception | None = None


@functools.cache
def _resolve(repository: Repository, revision: str) -> _Listing:
    """The commit and its files, or the cache's commit and none if the hub doesn't answer.

    A process asks once, so its config and tokenizer agree even if the branch moves meanwhile.
    """
    try:
        info = HfApi(token=repository.secret).model_info(
            repository.name, revision=revision, timeout=TIMEOUT_SECONDS
        )
        if not info.sha:
            raise ValueError("Its answer names no commit.")
    except Exception as error:  # the hub's errors and its HTTP library's share no base class
        if (commit := repository.cached_commit(revision)) is None:
            raise
        if not constants.HF_HUB_OFFLINE:
            log.warning(
                f"The hub didn't provide {repository.name} ({summary_of(error)}), "
                f"so its cached commit {commit} is used."
            )
        return _Listing(commit, failure=error)
    return _Listing(info.sha, tuple(file.rfilename for file in info.siblings or ()))


def summary_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
